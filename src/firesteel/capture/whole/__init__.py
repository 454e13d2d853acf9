"""Captures a call that has to be one graph and nothing else, as an export does. Start at `attempt.py`."""
