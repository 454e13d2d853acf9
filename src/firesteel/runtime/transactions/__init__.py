"""Makes a call a transaction: undoes what a failed one changed, so that it can run again as plain Python.

Start at `rollback.py`. `undo_log.py` restores written elements, and `random_streams.py` the random state.
"""
