"""Plugs firesteel into torch's own compiler. No other module of ours touches that.

`install` has firesteel serve `torch.compile` itself, for `firesteel run`. `backend` is what
`torch.compile(model, backend="firesteel")` finds through its entry point: there torch captures, and we compile.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.spawn
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel import api
from firesteel.errors import OptionError, environment_flag
from firesteel.marks import disable, mark_dynamic
from firesteel.options import BACKENDS
from firesteel.runtime.dispatch import set_stance
from firesteel.support.fx_nodes import captured_value, placeholders
from firesteel.torch_api.symbolic import expression

# The rest of torch calls torch.compile for what only its own tracer does, such as `torch.cond` in eager code.
SERVED_PARTS_OF_TORCH = ("torch.nn.modules.module", "torch.compiler")
CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


@functools.cache
def install(background: bool = False) -> None:
    """Make `torch.compile`, `Module.compile`, `torch.compiler.set_stance` and `reset` firesteel's from now on."""
    torch_compile, torch_reset = torch.compile, torch.compiler.reset

    @functools.wraps(torch_compile)
    def compile(model: Any = None, **settings: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("torch.") and caller not in SERVED_PARTS_OF_TORCH:
            return torch_compile(model, **settings)
        if environment_flag("TORCH_COMPILE_DISABLE") or environment_flag("TORCHDYNAMO_DISABLE"):
            settings["disable"] = True
        if settings.get("recompile_limit") is None and (config := sys.modules.get("torch._dynamo.config")):
            settings["recompile_limit"] = config.recompile_limit
        return api.compile(
            model, **{"background": background, **settings, "backend": _registered(settings.get("backend"))}
        )

    @functools.wraps(torch_reset)
    def reset() -> None:
        api.reset()
        if "torch._dynamo" in sys.modules:
            torch_reset()

    torch.compile, torch.compiler.reset, torch.compiler.set_stance = compile, reset, set_stance
    # A spawned process unpickles its parent's preparation data before the script runs, and so calls this function.
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "firesteel": _Installer(background)}


def _registered(backend: Any) -> Any:
    """Look up the function behind a name that a script or a package has registered with torch."""
    if not isinstance(backend, str) or backend in (*api.BACKEND_FOR, *BACKENDS):
        return backend
    from torch._dynamo.backends.registry import list_backends, lookup_backend

    if backend not in list_backends(exclude_tags=()):
        valid = ", ".join(map(repr, dict.fromkeys([*BACKENDS, *api.BACKEND_FOR, *list_backends()])))
        raise OptionError(f"Unknown backend {backend!r}. The valid ones are {valid}.")
    return lookup_backend(backend)


class _Installer(NamedTuple):
    background: bool

    def __reduce__(self) -> tuple[Callable[[bool], None], tuple[bool]]:
        return install, (self.background,)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph that torch has captured. Its code is plain Python, so it is captured as any function is."""
    _hide_backward_passes_from_torch()
    dynamic_dims = _read_sizes_from_tensors(module)
    numbers = _unwrap_numbers(module)
    _replace_higher_order_operators(module)
    rewritten = fx.GraphModule(module, module.graph)
    compiled = api.compile(rewritten.forward, mode=mode, options=options, name="torch.compile's graph")

    def run(*inputs: Any) -> Any:
        if numbers:
            inputs = tuple(each.item() if position in numbers else each for position, each in enumerate(inputs))
        if not dynamic_dims:
            return compiled(*inputs)
        with contextlib.ExitStack() as marked:  # the first call tells us which sizes torch has seen change
            while dynamic_dims:
                position, dims = dynamic_dims.popitem()
                attributes = vars(inputs[position])
                before = set(attributes)
                mark_dynamic(inputs[position], dims)
                for name in attributes.keys() - before:
                    marked.callback(attributes.pop, name, None)
            return compiled(*inputs)

    return run


@functools.cache
def _hide_backward_passes_from_torch() -> None:
    """Keep torch from tracing our runtime when a function that it compiles calls `loss.backward()`."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    from firesteel.runtime.autograd import node as autograd

    for each in vars(autograd).values():
        if isinstance(each, type(torch.autograd.Function)):
            set_code_exec_strategy(each.backward.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def _replace_higher_order_operators(module: fx.GraphModule) -> None:
    """Replace the operators that take graphs. Their Python is torch's dispatcher, which is full of graph breaks.

    The one for a checkpoint leaves the random state to torch's own back end, and would draw each dropout anew.
    """
    from torch.utils.checkpoint import checkpoint

    for block in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        for node in [node for node in block.graph.nodes if isinstance(node.target, torch._ops.HigherOrderOperator)]:
            if node.target.name() in CHECKPOINTS:
                kept = node.kwargs.get("preserve_rng_state", True)
                node.target, node.kwargs = checkpoint, {"use_reentrant": False, "preserve_rng_state": kept}
            elif block is module:
                node.target, node.args = _call_eagerly, (node.target, *node.args)
        fx.GraphModule.recompile(block)  # now: torch's lazy modules would do it in the middle of a call


@disable
def _call_eagerly(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def _unwrap_numbers(module: fx.GraphModule) -> set[int]:
    """Have the graph take floats directly, and return the positions of those inputs.

    torch passes a float that may change, such as a norm's `eps`, as a tensor that the graph calls `item` on.
    """
    positions = set()
    for position, node in enumerate(placeholders(module.graph)):
        was_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        if was_wrapped and node.users and all(user.target == "item" for user in node.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
    return positions


def _read_sizes_from_tensors(module: fx.GraphModule) -> dict[int, list[int]]:
    """Have the graph read its sizes from its tensors, and return the symbolic dimensions of each, by position.

    torch passes each symbolic size as an input of its own, which would hide from us that it is a tensor's.
    """
    inputs = [(node, captured_value(node)) for node in placeholders(module.graph)]
    sizes = {str(value): node for node, value in inputs if isinstance(value, torch.SymInt)}
    dynamic_dims: dict[int, list[int]] = {}
    for position, (node, value) in enumerate(inputs):
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) and not value.is_nested else ()):
            if isinstance(size, torch.SymInt) and not expression(size).is_number:
                dynamic_dims.setdefault(position, []).append(dim)
                if (given := sizes.pop(str(size), None)) is not None and given.users:
                    with module.graph.inserting_before(next(n for n in module.graph.nodes if n.op != "placeholder")):
                        given.replace_all_uses_with(module.graph.call_method("size", (node, dim)))
    return dynamic_dims
