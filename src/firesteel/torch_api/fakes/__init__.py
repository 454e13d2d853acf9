"""Shape inference: the sizes, strides and dtypes that operators give, computed on fake tensors.

`mode` dispatches each ATen call to a dry run on zeros (`dry_runs`) or to torch's fake kernel. The
stages use it through `inference`. The mode, capture and the graph stage each cache results in a `shape_cache`.
"""
