"""`background=True`: a call that has no code runs eagerly, and leaves a record from which another thread compiles it.

Start at `deferred_call.py`. The thread and its queue are in `runtime/worker.py`.
"""
