"""Shape inference: fake tensors, and the sizes, strides and dtypes that operators give."""
