"""Writes docs/operators.md from the table of lowering rules."""

import collections
import textwrap
from pathlib import Path

from firesteel.loops.lowering import RULES

FAMILIES = {
    "Arithmetic, comparison and math": "arithmetic",
    "Activations": "activations",
    "Views, writes through them, copies and casts": "views pairs",
    "Factories, concatenation and padding": "construction",
    "Reductions and scans": "reductions",
    "Softmax and norms": "norms",
    "Gathers and scatters": "gather_scatter bags",
    "Sorting and histograms": "sorting",
    "Pooling": "pooling",
    "Resampling": "resampling grid_sampling",
    "Losses": "losses",
    "Linear algebra, on matrices of up to 8 x 8": "linalg",
    "Random numbers": "draws",
}
OTHERS = "Matmul, convolution and attention"

INTRODUCTION = """\
# Operators

<!-- Written by tools/list_operators.py. -->

These {count} ATen operators become native kernels, for `bool`, `uint8`, `int8` to `int64`, `float16`, `bfloat16`,
`float32` and `float64`. So do their in-place and `out=` forms, and the functions that PyTorch defines in terms of them,
such as `linear`, `einsum`, `rms_norm` and `cross_entropy`. On the CPU, so does `multinomial` for one sample or
without replacement.

Any other operator is called in ATen between kernels. It stays in the graph, gives eager's result, and is not fused:

| Runs in ATen | Examples |
|---|---|
| [Other random draws](numerics.md#random-numbers) | `randperm`, `poisson`, `randn` in `float64` |
| Results whose size depends on data | `nonzero`, `unique`, `masked_select` |
| Medians, large factorizations, transforms and special functions | `median`, `linalg.svd`, `fft`, `digamma` |
| Uses at which ATen is faster | the gradient of a sparse `grid_sample`, a long matmul into a tiny result |
| Sparse, quantized and 8-bit float tensors, and [some uses of complex ones](numerics.md#complex-numbers) | |
| Most operators on an empty tensor, and rare settings of a listed one | `grid_sample(mode="bicubic")` |
| Custom operators | |

`firesteel.explain` and `FIRESTEEL_LOGS=perf_hints` name each one, with its reason and your line. A bad index or an
integer division by zero raises eager's exception in either case. [The loop IR](internals/loops.md) says how to add an
operator.
"""


def page():
    titles = {module: title for title, modules in FAMILIES.items() for module in modules.split()}
    names = collections.defaultdict(set)
    for operator, rule in RULES.items():
        if not hasattr(operator, "overloadpacket"):  # a function of firesteel's own
            continue
        names[titles.get(rule.func.__module__.rpartition(".")[2], OTHERS)].add(operator.overloadpacket.__name__)
    sections = [INTRODUCTION.format(count=len(set().union(*names.values())))]
    for title in (*FAMILIES, OTHERS):
        listed = ", ".join(f"`{name}`" for name in sorted(names[title], key=lambda name: (name.strip("_"), name)))
        sections.append(f"## {title}\n\n{textwrap.fill(listed, 120)}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/operators.md").write_text(page())
