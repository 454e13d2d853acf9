"""The part of capture that knows torch.

`recording/` runs tensor operations on fakes and builds the FX graph and its guards. Start at `operator_calls.record`.
`models/` says what torch's functions do in terms of that. Start at `torch_ops`, which covers all plain operators.
`subclasses/` lies between the two, and takes a call through the user's overrides down to plain tensors.
"""
