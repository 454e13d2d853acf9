"""What firesteel asks of the operating system."""
