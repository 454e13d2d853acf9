"""Checks new code on its first calls, finds the stage at fault if a check fails, and writes a reproducer.

Start at `attach`, which is all that the driver calls, and `state`, which knows what is still unchecked. The checks are
`python_check` (a segment against the user's real Python), `graph_check` (compiled code against the captured graph) and
`backward_check`. `bisection` narrows a failure down, using the graph that `recording` kept from before the passes.
"""
