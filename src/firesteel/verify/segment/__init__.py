"""Checks a segment's first call against the user's real Python, which sees faults of capture too."""
