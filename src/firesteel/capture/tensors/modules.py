"""The places where `torch.nn` steps outside what can be traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from firesteel.capture import calls
from firesteel.capture.frames import Outcome
from firesteel.capture.registry import models, replaces
from firesteel.capture.stops import Commit
from firesteel.capture.tensors.compiler_marks import caller_is_in
from firesteel.capture.values import Const, Value

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


@models("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters")
def initialise_lazily(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    raise Commit


def as_written(tracer: Tracer, function: Any, *args: Value, **kwargs: Value) -> Outcome:
    return calls.inline(tracer, tracer.world.known(function, tracer.world.spell(function), typed=True), args, kwargs)


@models(torch.backends.mha.get_fastpath_enabled)
def fast_path_is_enabled(tracer: Tracer) -> Outcome:
    """The fast path of `nn.Transformer*` is one opaque operator, which would leave nothing to compile."""
    return Const(False) if caller_is_in(tracer, "nn") else as_written(tracer, torch.backends.mha.get_fastpath_enabled)


@replaces("torch.nn.modules.transformer._detect_is_causal_mask")
def detect_causal_mask(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Eager reads the mask only to choose a kernel. Applying it gives the same values."""
    return is_causal is True


@models(nn.TransformerEncoder.forward)
def encode(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Outcome:
    nests = tracer.truth(tracer.run(tracer.inline(_would_nest, *args, **kwargs)))
    if nests and tracer.truth(tracer.run(as_written(tracer, torch.backends.mha.get_fastpath_enabled))):
        return tracer.inline(_encode_as_if_nested, *args, **kwargs)
    return as_written(tracer, nn.TransformerEncoder.forward, *args, **kwargs)


def _would_nest(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> bool:
    if src_key_padding_mask is None or mask is not None or src.dim() != 3 or torch.is_autocast_enabled():
        return False
    first = self.layers[0]
    if not getattr(self, "use_nested_tensor", False) or first.training:
        return False
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters())))


def _encode_as_if_nested(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Tensor:
    """When all padding is on the right, eager drops it on the way in and puts zeros in its place on the way out."""
    padded = src_key_padding_mask.bool()
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padded)
    on_the_right = (padded[:, 1:] >= padded[:, :-1]).all()
    src = src.masked_fill((padded & on_the_right).unsqueeze(-1), 0.0).contiguous()
    return src if self.norm is None else self.norm(src)
