"""Compiles a function and shows the ATen graphs that reach the target."""

import torch

import firesteel
from firesteel.report import logs


def compile_and_run(function, *args, **options):
    """The result, and the text of the graphs."""
    firesteel.reset()
    with logs.captured("post_grad_graphs") as graphs:
        result = firesteel.compile(function, fullgraph=True, **options)(*args)
    assert graphs and not firesteel.stats()["reruns"]
    return result, "\n".join(graphs)


def same_as_eager(function, *args, tolerance=1e-5, **options):
    result, text = compile_and_run(function, *args, **options)
    torch.testing.assert_close(result, function(*args), rtol=tolerance, atol=tolerance, equal_nan=True)
    return text


def lines_with(text, word):
    return [line for line in text.splitlines() if f"aten.{word}" in line]
