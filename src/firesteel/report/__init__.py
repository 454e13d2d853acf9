"""What the compiler tells its user: logs, counters and timings."""
