"""On a GPU, the host runs the control flow of regions, around Triton's kernels."""

import pytest
import torch
from region_harness import Compiled, aten, cond, loop, while_loop
from triton_harness import DEVICE, sample, triton_target

from firesteel.options import Options
from firesteel.runtime.ops.host_support import KernelError
from firesteel.targets.cuda.compile import compile_graph


def test_regions_run_on_the_host():
    total = aten.sum.default

    def turn(t, x, xs, weight):
        x = aten.tanh.default(x @ weight + xs[t * t] * (t * 0.5))
        (x,) = cond(total(x) < 0, lambda x: [x * -1], lambda x: [x + 1], [x])
        (x,) = while_loop(lambda x: [total(x * x) < 500], lambda x: [aten.flip.default(x, [0]) * 2], [x])
        return x * 0.1, total(x)

    tensors = sample(10, 4, 6), sample(4, 6), sample(6, 6)
    graph = Compiled(lambda n, xs, x, weight: loop(turn, n, [x], [xs, weight]), 3, *tensors).reference
    with triton_target() as launches:
        run = compile_graph(graph.module, Options(), DEVICE).load()
        for count in (3, 2):
            torch.testing.assert_close(run(count, *tensors), graph(count, *tensors), rtol=1e-4, atol=1e-4)
        assert launches
        with pytest.raises(KernelError):
            run(5, *tensors)
