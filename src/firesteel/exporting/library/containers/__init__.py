"""Writers of the files that a system's dynamic loader opens. Start at `shared_library.py`."""
