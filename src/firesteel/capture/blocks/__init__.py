"""Traces a repeated module once, and replays a summary of that call for the modules that are like it.

Start at `repeats.py`, which models a module's call. `visits.py` observes one that is traced, `summaries.py` makes it
apply to others, and `interface.py` describes the values that go in and out.
"""
