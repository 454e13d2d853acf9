"""Programs that mix NumPy and torch."""

import numpy as np
import torch

CALLS = range(3)


def case_tensor_to_numpy_and_back_is_one_graph(compile):
    """A step that is written in NumPy between two tensor operations is captured whole."""

    def program(x):
        array = (x * 2).numpy()
        return torch.from_numpy(np.sqrt(np.abs(array)).sum(axis=1)) + 1

    f = compile(program, fullgraph=True)
    return [f(torch.randn(3, 4)) for _ in CALLS]
