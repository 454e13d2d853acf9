"""Records tensor operations on fake tensors, and builds the FX graph and its guards.

`operator_calls` records one call into the `OpRecorder`, which holds the `graph_inputs` and the `traced_modes`.
`tensor_tracer` attaches the recorder to the interpreter, and compiles and guards the graph when the segment ends.
"""
