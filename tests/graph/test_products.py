"""GEMMs with broadcast factors, of depth 1, or with a Jacobian's basis, against eager."""

import pytest
import torch
from graph.graph_harness import lines_with, same_as_eager

import firesteel


def basis_times(x, w):
    basis = x.new_zeros(2, 4, 4)
    basis.diagonal(0, 1, 2).fill_(1)
    return basis.view(8, 4) @ w


PROGRAMS = {
    "equal rows": (lambda x, w: x[:1].expand(5, 4) @ w, "float32[1, 6]"),
    "equal columns": (lambda x, w: torch.bmm(x[None], w[None, :, :1].expand(1, 4, 7)), "float32[1, 3, 1]"),
    "depth 1": (lambda x, w: x[:, :1] @ w[:1], None),
    "basis": (basis_times, None),
}


@pytest.mark.parametrize("value", [1.5, 0.0, torch.inf, torch.nan])
@pytest.mark.parametrize("name", PROGRAMS)
def test_cheaper_forms_keep_special_values(name, value):
    program, left = PROGRAMS[name]
    x, w = torch.randn(3, 4), torch.randn(4, 6)
    x[1, 0] = w[0, 0] = w[0, 2] = w[3, 2] = value
    text = same_as_eager(program, x, w)
    products = lines_with(text, "mm") + lines_with(text, "bmm")
    assert len(products) == bool(left) and all(left in line for line in products)


def test_an_outer_product_keeps_the_sign_of_zero():
    assert firesteel.compile(torch.mm, verify="never")(-torch.ones(4, 1), torch.zeros(1, 4)).signbit().all()
