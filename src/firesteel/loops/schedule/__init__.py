"""Turns stages into steps: `fuse` forms each `group`, `linearize` writes its statements, and `step_builder` binds the
kernels to buffers, orders the steps and plans the arena."""
