"""Models of torch's functions, one module for each part of torch. Importing this package registers them."""

# Rules are tried in the order of import. A mark on a function must win, so `torch_modes` precedes `torch_ops`.
from firesteel.capture.tensors.models import (  # noqa: F401
    constructors,
    flex_attention,
    higher_order_ops,
    overrides,
    sparse_rows,
    tensor_queries,
    tensor_rows,
    torch_ao,
    torch_autograd,
    torch_func,
    torch_modes,
    torch_nn,
    torch_ops,
    torchscript,
    transformer_fast_paths,
)
