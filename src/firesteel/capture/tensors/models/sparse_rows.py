"""Sparse gradients, as far as optimizers use them: a COO tensor with one sparse dimension is two dense tensors.

One that the trace makes is a virtual `Tensor`. If it meets any other operator, or outlives the segment, the trace
starts again and CPython makes it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.calls import run_model
from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.tracer import Model, Outcome, exits_with, models, wraps_models
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, Virtual, new_tuple
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.runtime.polyfills import sparse
from firesteel.torch_api.symbolic import statically_known_true, unbacked_scalars
from firesteel.torch_api.tracing import function_modes_hidden

Rule = Callable[..., Value | None]  # None leaves the call to the usual model
_RULES: dict[int, Rule] = {}  # by the address of the function
INDICES = "<indices>"


class SparseRows(NamedTuple):
    indices: Value
    values: Value
    shape: tuple[int, ...]
    is_coalesced: bool


class _Outside(dict[Value, SparseRows | None]):
    """The parts of each sparse tensor from outside."""


def is_sparse(value: Value) -> bool:
    """This adds no guard: a dense tensor gets its own where it is used."""
    if type(value) is Virtual:
        return INDICES in value.fields
    if type(value) is not Known or type(value.obj) is not Tensor:
        return False
    with function_modes_hidden():
        return value.obj.layout is torch.sparse_coo


def _parts(tracer: TorchTracer, tensor: Value) -> SparseRows | None:
    if not is_sparse(tensor):
        return None
    if type(tensor) is Virtual:
        indices, values, shape, is_coalesced = tensor.fields.values()
        return SparseRows(indices, values, tracer.constant(shape), tracer.constant(is_coalesced))
    known, seen = tracer.graph.known(tensor), tracer.scratch(_Outside)
    if known not in seen:
        tracer.env.type_of(known)
        found = tracer.compute(sparse.outline_of(known.obj), sparse.outline_of, known)
        seen[known] = None
        if not tracer.env.is_object(found, None):
            outline = tracer.constant(folding.adopt(tracer, found.obj, found.source))
            indices, values = (tracer.compute_method(getattr(known.obj, name)(), known, name) for name in _PARTS)
            seen[known] = SparseRows(indices, values, *outline)
    return seen[known]


def _new(tracer: TorchTracer, indices: Value, values: Value, shape: tuple[int, ...], is_coalesced: bool) -> Virtual:
    fields = {INDICES: indices, "<values>": values, "<shape>": Const(shape), "<coalesced>": Const(is_coalesced)}
    made = Virtual(Tensor, **fields)
    tracer.made_at[made] = tracer.step
    return made


def sparse_attribute(tracer: TorchTracer, tensor: Value, name: str) -> Value | None:
    if (parts := _parts(tracer, tensor)) is None:
        return None
    if name in ("dtype", "device", "requires_grad"):
        return tracer.attribute(parts.values, name)
    answers = {"is_sparse": True, "layout": torch.sparse_coo, "ndim": len(parts.shape)}
    return _size(tracer, parts) if name == "shape" else Const(answers[name]) if name in answers else None


@wraps_models
def _with_sparse_rule(target: Any, model: Model) -> Model:
    if (rule := _RULES.get(id(target))) is None:
        return model

    def either(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
        may_apply = target is torch.sparse_coo_tensor or any(map(is_sparse, args))
        found = rule(tracer, *args, **kwargs) if may_apply and not tracer.graph.overrides.has_mode else None
        return run_model(tracer, model, args, kwargs) if found is None else found

    return either


def _rule(*functions: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(map(id, functions), rule))
        return rule

    return register


def _method(*functions: Any) -> Callable[[Rule], Rule]:
    """Register a rule that takes the parts of `self`, and no other argument."""

    def call(rule: Rule, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value | None:
        parts = _parts(tracer, args[0]) if len(args) == 1 and not kwargs else None
        return parts and rule(tracer, parts, args[0])

    def register(rule: Rule) -> Rule:
        _rule(*functions)(partial(call, rule))
        return rule

    return register


_PARTS = "_indices", "_values"
_method(Tensor._indices)(lambda tracer, parts, _: tracer.apply(Tensor.detach, parts.indices))
_method(Tensor._values)(lambda tracer, parts, _: tracer.apply(Tensor.detach, parts.values))
_method(Tensor.dim)(lambda tracer, parts, _: Const(len(parts.shape)))
_method(Tensor.is_complex, torch.is_complex)(lambda *_: Const(False))


@_method(Tensor.size)
def _size(tracer: TorchTracer, parts: SparseRows, _: object = None) -> Value:
    return new_tuple(map(Const, parts.shape), torch.Size)


@_method(Tensor.coalesce)
def _coalesce(tracer: TorchTracer, parts: SparseRows, tensor: Value) -> Value | None:
    if parts.is_coalesced:
        return tensor
    count = fake_of(tracer, parts.values).shape[0]
    if unbacked_scalars(count) or count < 2:  # it may be coalesced already
        return None
    indices, values = tracer.unpack(tracer.run(tracer.inline(sparse.coalesce, parts.indices, parts.values)))
    return _new(tracer, indices, values, parts.shape, True)


@_method(Tensor.neg, Tensor.__neg__, torch.neg)
def _negate(tracer: TorchTracer, parts: SparseRows, _: Value) -> Value:
    indices, values = tracer.unpack(tracer.run(tracer.inline(sparse.negate, parts.indices, parts.values)))
    return _new(tracer, indices, values, parts.shape, parts.is_coalesced)


def _is_plain_dense(tracer: TorchTracer, value: Value) -> bool:
    is_plain = tracer.env.type_of(value) in (Tensor, torch.nn.Parameter) and not is_sparse(value)
    return is_plain and not (fake_of(tracer, value).requires_grad and tracer.graph.modes.grad_enabled)


def _alike(tracer: TorchTracer, dense: Value, other: Value) -> SparseRows | None:
    """The parts of `other`, if `dense` has its shape, dtype and device."""
    if not _is_plain_dense(tracer, dense) or (parts := _parts(tracer, other)) is None:
        return None
    whole, values = fake_of(tracer, dense), fake_of(tracer, parts.values)
    return parts if (whole.shape, whole.dtype, whole.device) == (parts.shape, values.dtype, values.device) else None


@_rule(Tensor.add_)
def _add_into(tracer: TorchTracer, /, *args: Value, alpha: Value = NONE, **others: Value) -> Value | None:
    if len(args) != 2 or others or (alpha is not NONE and tracer.env.type_of(alpha) not in (int, float)):
        return None
    parts = _alike(tracer, *args)
    return parts and tracer.run(tracer.inline(sparse.add_into, args[0], parts.indices, parts.values, alpha))


@_rule(Tensor.sparse_mask)
def _mask(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value | None:
    if len(args) != 2 or kwargs or (parts := _alike(tracer, *args)) is None or not parts.is_coalesced:
        return None
    indices, values = tracer.unpack(tracer.run(tracer.inline(sparse.mask, args[0], parts.indices)))
    return _new(tracer, indices, values, parts.shape, True)


@_rule(torch.sparse_coo_tensor)
def _construct(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value | None:
    if (
        len(args) != 3
        or kwargs
        or not all(is_tensor(tracer, each) and _is_plain_dense(tracer, each) for each in args[:2])
    ):
        return None
    if not tracer.env.is_instance(args[2], (tuple, list)) or tracer.graph.modes.default_device:
        return None
    indices, values = (fake_of(tracer, each) for each in args[:2])
    shape = tuple(tracer.constant(args[2]))
    if (indices.dtype, indices.ndim, values.ndim) != (torch.int64, 2, len(shape)) or not shape or values.requires_grad:
        return None
    pairs = zip((*indices.shape, *values.shape[1:]), (1, values.shape[0], *shape[1:]))
    fits = all(type(size) is int and size >= 0 for size in shape) and all(
        statically_known_true(a == b) for a, b in pairs
    )
    if not (fits and values.is_floating_point() and indices.device.type == values.device.type == "cpu"):
        return None
    is_checked = tracer.compute(sparse.checks_invariants(), sparse.checks_invariants)
    return None if tracer.env.truth(is_checked) else _new(tracer, args[0], args[1], shape, False)


@_rule(Tensor.new)
def _construct_like(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value | None:
    if len(args) != 4 or (parts := _parts(tracer, args[0])) is None or not is_tensor(tracer, args[2]):
        return None
    is_alike = fake_of(tracer, args[2]).dtype == fake_of(tracer, parts.values).dtype
    return _construct(tracer, *args[1:], **kwargs) if is_alike else None


models(torch.sparse_coo_tensor, Tensor.sparse_mask)(
    exits_with(GraphBreak, "an operation gives a tensor that is not dense", "Only dense tensors are compiled.")
)
