"""What the compiler changes in the process while it works: signal handlers, the cycle collector, warning filters."""
