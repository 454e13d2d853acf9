"""Programs that call descriptors by hand."""

import inspect

import torch


def case_getattr_static_on_what_is_no_class(compile):
    """`inspect` tells a class by the TypeError that `type.__mro__` raises for anything else."""
    f = compile(lambda x: x + (inspect.getattr_static(len, "missing", None) is None))
    return [f(torch.ones(2)) for _ in range(3)]
