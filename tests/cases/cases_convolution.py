"""A convolution's result, and each of its gradients, depends on the elements that eager reads and on no others."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def case_convolution_of_a_mask_counts_exactly(compile):
    """A convolution of zeros and ones with a kernel of ones counts exactly, so a hole stays a hole."""
    ones = torch.ones(32, 32, 3, 3)

    def program(x, known, weight):
        count = F.conv2d(known, ones, padding=1)
        covered = count > 0
        return torch.where(covered, F.conv2d(x * known, weight, padding=1) * 288 / count, 0.0), covered

    f, weight, seen = compile(program, fullgraph=True), torch.randn(32, 32, 3, 3) / 17, []
    for hole in (0, 9, 11, 14):
        known = torch.ones(1, 32, 32, 32)
        known[..., 5 : 5 + hole, 7 : 7 + hole] = 0
        seen.append(f(torch.randn(1, 32, 32, 32), known, weight))
    return seen


def case_missing_pixel_spoils_only_its_neighbours(compile):
    """A NaN in an image spoils the results whose window holds it, and no others."""
    conv = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    f, seen = compile(conv, fullgraph=True), []
    for missing in (None, 5, 12, 18):
        x = torch.randn(1, 32, 32, 32)
        if missing:
            x[0, 0, missing, missing] = math.nan
        seen.append(f(x))
    return seen
