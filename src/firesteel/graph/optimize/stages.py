"""Which passes a forward or backward graph takes, in order."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from torch import Tensor

from firesteel.graph.optimize.editing import Edit, as_pass
from firesteel.graph.optimize.freezing import freeze
from firesteel.options import Options
from firesteel.passes import chain
from firesteel.torch_api.fake_kernels import Fakes


def late_passes(options: Options, fakes: Fakes, early: Mapping[str, Edit], weights: Mapping[str, Tensor]) -> chain:
    """What follows the `early` passes, which are exact and see forward and backward as one graph."""
    edits: dict[str, Edit] = {}
    if weights:
        edits["freeze"] = functools.partial(freeze, weights=weights)
    return chain(*(as_pass(name, edit, fakes) for name, edit in edits.items()))
