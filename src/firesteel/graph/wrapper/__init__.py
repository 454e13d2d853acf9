"""The wrapper around the compiled graphs, which restores what the functional form leaves out.

That is: outputs that are views or are one object, autograd history, the thread's modes, and the random state after a
failure. `ir.py` defines its steps, `planner.py` chooses them, and `to_python.py` prints them.
"""
