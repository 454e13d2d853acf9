"""Wraps torch's private API, so that supporting a new torch release is mostly a change to this folder.

- `operators` reads schemas and kernels, and `aten_properties` lists what schemas do not say.
- `symbolic` reads symbolic scalars, and `fakes/` infers shapes. Start at `fakes/mode.py`.
- `autograd`, `dispatch_modes` and `tracing` wrap the private state of those parts of torch.
- `native` and `unsafe` know the memory layout of tensors.

Only `fakes/` may import sympy. `names` looks private names up so that a missing one cannot break `import firesteel`.
"""
