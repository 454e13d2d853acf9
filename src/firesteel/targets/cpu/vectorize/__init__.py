"""The vectorizer, which emits the loop IR's kernels as explicit vector code. Start at `parallel_loops.emit_loops`.

It asks `cost_model.py` which loop to vectorize, emits the parallel and then the serial loops, and hands each
statement to `statements.py`.
"""
