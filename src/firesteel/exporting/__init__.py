"""`firesteel.export`: a model as a shared library that needs no Python. Start at `program.py`."""
