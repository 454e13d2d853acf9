"""Traces a repeated module once, and replays a summary of that call for the modules that are like it.

Start at `repeats.py`, which models a module's call. `visits.py` observes one that is traced, `summaries.py` makes it
apply to others, `interface.py` describes the values that go in and out, and `surroundings.py` the pending writes.
When the segment ends, `outlining.py` gives equal layers one body, with a copy of the ops that `masks.py` finds.
"""
