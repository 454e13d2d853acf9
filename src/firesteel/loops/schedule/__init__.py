"""Turns stages into steps: `fuse` forms the kernels, `linearize` and `loop_order` write their statements,
`step_builder` binds them to buffers, `code_motion` reorders work, and `memory_plan` lays out the arena."""
