"""All that a call of compiled code needs, and all that a warm start imports.

A call goes from `proxy` through `dispatch` to a `segment`, and on through `trampoline` after a graph break. A segment's
graph is a loaded `artifact`, which calls into `cpu`, `cuda`, `ops` and `autograd`.
"""
