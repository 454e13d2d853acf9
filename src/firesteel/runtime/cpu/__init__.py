"""What compiled CPU code needs when it runs: its binding to Python, and its memory."""
