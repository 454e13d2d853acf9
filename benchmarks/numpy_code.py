"""Times everyday NumPy code, plain and compiled, in turns on one thread: `python benchmarks/numpy_code.py`."""

import statistics
import time

import numpy as np
import torch

import firesteel


def nearest_mean(points, means):
    return np.argmin(np.linalg.norm(points - means[:, None], axis=2), axis=0)


def pointwise_chain(a, b):
    return np.sqrt(a * a + b * b) * np.sin(a) + np.tanh(b) / 2 - 1


def gravity(positions, masses):
    apart = positions[None] - positions[:, None]
    return (apart * (((apart * apart).sum(-1) + 0.01) ** -1.5 * masses)[..., None]).sum(1)


def standardize(a):
    return (a - a.mean(0)) / a.std(0)


def stencil(u):
    v = u.copy()
    v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return v


def update_in_place(a, b):
    a *= 0.5
    a += b


JOBS = [
    (nearest_mean, (50000, 2), (20, 2)),
    (pointwise_chain, (500000,), (500000,)),
    (gravity, (500, 3), (500,)),
    (standardize, (5000, 64)),
    (stencil, (512, 512)),
    (update_in_place, (500000,), (500000,)),
    (pointwise_chain, (8,), (8,)),
]
WARM_UP, TURNS = 5, 40


def milliseconds(function, arrays):
    start = time.process_time()
    function(*arrays)
    return (time.process_time() - start) * 1e3


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Code | Shape | NumPy | Compiled |\n|---|---|---:|---:|")
    for function, *shapes in JOBS:
        arrays = [np.random.default_rng(seed).normal(size=shape) for seed, shape in enumerate(shapes)]
        both = function, firesteel.compile(function, fullgraph=True, dynamic=False)
        turns = [[milliseconds(each, arrays) for each in both] for _ in range(WARM_UP + TURNS)][WARM_UP:]
        plain, compiled = map(statistics.median, zip(*turns))
        print(f"| `{function.__name__}` | {' x '.join(map(str, shapes[0]))} | {plain:.3g} | {compiled:.3g} |")
