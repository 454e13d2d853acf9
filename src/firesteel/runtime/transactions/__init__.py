"""Makes a call a transaction: undoes what a failed one changed, so that it can run again as plain Python.

`rollback.py` restores written elements and modes, and `random_streams.py` the random state.
"""
