"""Turns stages into steps: `fuse` forms each `group`, `linearize` writes its statements, `step_builder` binds the
kernels to buffers and orders the steps, and `memory_plan` lays out the arena."""
