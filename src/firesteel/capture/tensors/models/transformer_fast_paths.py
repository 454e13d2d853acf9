"""Polyfills of the fast paths that `nn.Transformer*` and `nn.MultiheadAttention` take in inference.

Each is one opaque operator, which would leave nothing to compile. So its steps are traced, and they are not those of
the ordinary path: any number in a mask but 0 hides, a causal hint is ignored, and an empty row gives NaN.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.tracer import Outcome, models, polyfills
from firesteel.capture.interpreter.values import Const, Value
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.tracing import private

BY_KEY = 1  # the type of a mask that has one row for each item of the batch
_DETECT = private("nn.modules.transformer._detect_is_causal_mask")
_STACKS = nn.TransformerEncoder.forward.__code__, nn.TransformerDecoder.forward.__code__
_ASSERT = private("_assert_async")[0]
_CANONICAL_MASK = private("nn.functional._canonical_mask")[0]


@polyfills(*private("_native_multi_head_attention"))
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if query is key and key is value:
        projected = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = tuple(map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    q, k, v = [each.unflatten(2, (heads, -1)).transpose(1, 2) for each in projected]
    needs_weights = need_weights and query.numel() > 0
    if mask is None and not needs_weights:
        mixed = functional.scaled_dot_product_attention(q, k, v)
    else:
        scores = q @ k.mT * (width // heads) ** -0.5
        if mask is not None:
            hidden = mask.view(q.shape[0], 1, 1, k.shape[2]) if mask_type == BY_KEY else mask
            scores = scores.masked_fill(hidden.bool(), -math.inf)
        weights = scores.softmax(-1)
        mixed = weights @ v
    result = functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, None if not needs_weights else weights.mean(1) if average_attn_weights else weights


@polyfills(*private("_transformer_encoder_layer_fwd"))
def encoder_layer(
    x: Tensor, width: int, heads: int,
    weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float,
    first_gain: Tensor, first_shift: Tensor, second_gain: Tensor, second_shift: Tensor,
    up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        projections = weight, bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(wide) if use_gelu else wide.relu(), down_weight, down_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        change = block(functional.layer_norm(x, gain.shape, gain, shift, eps) if norm_first else x)
        x = (change + x).to(change.dtype)  # eager adds in place, which shows under the CPU's autocast
        x = x if norm_first else functional.layer_norm(x, gain.shape, gain, shift, eps)
    return x


@models(*_DETECT)
def detect_causal_mask(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    """Reading the mask would break the graph. The standard layers take the answer only to choose a kernel."""
    if (outer := _variables_of_a_stack(tracer)) and tracer.truth(tracer.apply(_ignores_causal_hint, outer[0], *args)):
        return Const(False)
    return tracer.as_written(*_DETECT, *args, **kwargs)


def _variables_of_a_stack(tracer: TorchTracer) -> list[Value]:
    """Return the caller's variables, parameters first, if it is the `forward` of an encoder or a decoder."""
    return tracer.frames[-1].slots if tracer.frames and tracer.frames[-1].listing.code in _STACKS else []


def _ignores_causal_hint(stack: Any, mask: Tensor | None, is_causal: bool | None, size: int | None) -> bool:
    return mask is not None and is_causal is None and all(map(_is_standard, stack.layers))


def _is_standard(layer: Any) -> bool:
    """Tell whether no user code is given the causal hint."""
    kind = nn.TransformerDecoderLayer if isinstance(layer, nn.TransformerDecoderLayer) else nn.TransformerEncoderLayer
    if type(layer).forward is not kind.forward or type(layer)._sa_block is not kind._sa_block:
        return False
    return type(layer.self_attn).forward is nn.MultiheadAttention.forward


@models(nn.TransformerEncoder.forward)
def encode(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    if not tracer.truth(tracer.run(tracer.inline(_would_nest, *args, **kwargs))):
        return tracer.as_written(nn.TransformerEncoder.forward, *args, **kwargs)
    if not tracer.truth(tracer.run(tracer.inline(_hides_its_nesting, *args, **kwargs))):
        trouble = "hand nested tensors to a hook, or to a layer that is not the standard one"
    elif tracer.truth(tracer.apply(_is_autocast, args[0])):
        trouble = "nest its input under the CPU's autocast, and torch refuses the mixed dtypes"
    else:
        return tracer.inline(_encode_as_if_nested, *args, **kwargs)
    raise GraphBreak(f"`TransformerEncoder` would {trouble}", "Construct it with `enable_nested_tensor=False`.")


@models(*private("_nested_tensor_from_mask_left_aligned"))
def is_left_aligned(tracer: TorchTracer, src: Value, kept: Value) -> Value:
    """An encoder asks this ahead of its other reasons not to nest. If one of those holds, the answer does not count."""
    if (outer := _variables_of_a_stack(tracer)) and tracer.truth(tracer.apply(_stays_dense, *outer[:3], kept)):
        return Const(False)
    raise GraphBreak("whether a padding mask is left-aligned depends on its data")


def _stays_dense(self: Any, src: Tensor, mask: Tensor | None, kept: Tensor) -> bool:
    return kept.shape == src.shape[:2] and not _would_nest(self, src, mask, kept)


def _would_nest(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> bool:
    if src_key_padding_mask is None or mask is not None or src.dim() != 3 or torch.is_autocast_enabled():
        return False
    if not getattr(self, "use_nested_tensor", False) or not torch.backends.mha.get_fastpath_enabled():
        return False
    return _is_inference(self.layers[0]) and not (torch.is_grad_enabled() and src.requires_grad)


def _is_inference(layer: Any) -> bool:
    if layer.training or not torch.is_grad_enabled():
        return not layer.training
    parts = layer.self_attn, layer.norm1, layer.norm2, layer.linear1, layer.linear2
    return not any(each.requires_grad for part in parts for each in part.parameters())


def _hides_its_nesting(self: Any, *args: Any, **kwargs: Any) -> bool:
    """Tell whether each layer takes its fast path, so that none of the user's code meets a nested tensor."""
    return all(
        type(layer).forward is nn.TransformerEncoderLayer.forward and _is_inference(layer) and not _is_hooked(layer)
        for layer in self.layers
    )


def _is_autocast(self: Any) -> bool:
    return torch.is_autocast_enabled("cpu") and self.layers[0].linear1.weight.dtype != torch.get_autocast_dtype("cpu")


def _is_hooked(module: Any) -> bool:
    """Look for forward hooks by recursion, since `modules()` would take many times as long to trace."""
    children = [each for each in module._modules.values() if each is not None]
    return bool(module._forward_hooks or module._forward_pre_hooks) or any(map(_is_hooked, children))


def _encode_as_if_nested(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Tensor:
    """Eager keeps as many positions of each item as are not padding, and puts zeros in the place of the others.

    With `mask_check`, it does so only if all the padding is on the right.
    """
    _CANONICAL_MASK(src_key_padding_mask, "src_key_padding_mask", None, "mask", src.dtype)  # for its errors
    padded = src_key_padding_mask.bool().view(src.shape[:2])
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padded).sum(1, keepdim=True)
    if getattr(self, "mask_check", True):
        dropped = dropped & (dropped == padded).all()
    else:
        padded = dropped
    _ASSERT(~dropped.all())  # eager refuses to pad a batch that has nothing left
    for layer in self.layers:
        src = layer(src.masked_fill(dropped[..., None], 0.0), src_key_padding_mask=padded)
    src = src.masked_fill(dropped[..., None], 0.0).contiguous()
    return src if self.norm is None else self.norm(src)
