"""Models of torch's functions. Importing this package registers them."""

# ruff: noqa: F401

from firesteel.capture.tensors.models import (
    allowed,
    constructors,
    higher_order_ops,
    module_calls,
    numpy_arrays,
    symbolic_forms,
    tensor_queries,
    torch_autograd,
    torch_compiler,
    torch_func,
    torch_modes,
    torch_nn,
    torch_ops,
    torch_optim,
    transformer_fast_paths,
)
from firesteel.capture.tensors.recording import operator_calls, runtime_checks
