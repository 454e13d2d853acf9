"""Jagged nested tensors in capture. The graph holds only their values and offsets. Start at `rules.py`."""
