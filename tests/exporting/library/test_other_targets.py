"""Real exports agree with eager on each target, whose C library has its own math and whose code has its own ABI."""

import json
from pathlib import Path

import numpy as np
import pytest
import toolchains
import torch
from torch import nn

import firesteel

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("toolchain", toolchains.ALL),
    pytest.mark.filterwarnings("ignore:The export .* was not run"),
]


def results_of(toolchain, folder, model, inputs, **options):
    """Give the outputs of each variant that has run, and eager's."""
    with torch.no_grad():
        expected = model(*inputs)
    export = folder / "model"
    firesteel.export(model, export, inputs, target=toolchain.target, **options)
    for number, tensor in enumerate(inputs):
        tensor.numpy().tofile(folder / str(number))
    program = toolchain.build(Path(__file__).with_name("through_files.c"), folder / "program", export)
    variants = [each["instruction_set"] for each in json.loads((export / "manifest.json").read_text())["variants"]]
    ran = toolchain.run(program, export, folder, *variants).split()
    assert ran
    read = lambda name, like: torch.from_numpy(np.fromfile(folder / name, like.numpy().dtype)).view(like.shape)
    return [[read(f"{variant}.{at}", like) for at, like in enumerate(expected)] for variant in ran], list(expected)


def test_functions_that_call_the_c_library(toolchain, tmp_path):
    names = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 log1p erf erfc"
    unary = [getattr(torch, name) for name in [*names.split(), "lgamma"]]
    binary = torch.fmod, torch.pow, torch.hypot, torch.atan2

    def all_of_them(*tensors):
        return [each for x in tensors for each in (*(f(x) for f in unary), *(f(x, x.flip(0)) for f in binary))]

    x = torch.tensor([0.3, -0.7, 1.5, -2.457, 50.0, 85.0, 3e9, 2e19, -7.0, 1e-9, 0.0, float("inf")])
    results, expected = results_of(toolchain, tmp_path, all_of_them, (x, x.double()))
    for result in results:
        torch.testing.assert_close(result, expected, equal_nan=True)


@pytest.mark.parametrize("quantize, tolerance", [(None, 1e-4), ("int8", 0.05), ("int4", 0.3)])
def test_convolution_and_attention(toolchain, tmp_path, quantize, tolerance):
    torch.manual_seed(0)
    patches = nn.Conv2d(3, 128, 4, 4).eval()
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True).eval()
    model = lambda image: [layer(patches(image).flatten(2).mT)]
    results, [expected] = results_of(toolchain, tmp_path, model, (torch.randn(2, 3, 32, 32),), quantize=quantize)
    for [result] in results:
        assert (result - expected).norm() < tolerance * expected.norm()
        assert (result - results[0][0]).norm() < 0.01 * expected.norm()
