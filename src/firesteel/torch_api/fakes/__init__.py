"""Shape inference: the sizes, strides and dtypes that operators give, computed on fake tensors.

`mode` dispatches each ATen call to a dry run on zeros (`dry_runs`) or to torch's fake kernel (`corrections`). Capture
uses it through `input_fakes`, and the graph stage through `inference`. All three cache results in a `shape_cache`.
"""
