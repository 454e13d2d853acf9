"""Writes the graph of a TorchScript function or method as a Python function, for the tracer. That never runs.

This only reads the graph. A node that it cannot write becomes a call of `untranslated`, so a dead branch does no harm.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.support.source import block, execute, function, is_name, literal, tuple_of

Lines = list[str]
Node = Any  # of a `torch.Graph`, as are its values and blocks

_translations: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


def translation(script: Any) -> Callable[..., Any]:
    """That of a method takes the method's owner first."""
    if script not in _translations:
        writer = _Writer()
        source = writer.function(_inlined(script), script.schema)
        scope: dict[str, Any] = {each.__name__: each for each in (untranslated, attribute, of_type, int64, torch, math)}
        scope |= {"aten": torch.ops.aten, "constants": writer.constants, "DTYPES": _DTYPES, "__name__": "TorchScript"}
        _translations[script] = execute(source, "translation of TorchScript", scope)["script"]
    return _translations[script]


def _inlined(script: Any) -> Any:
    """Return a copy of the graph without calls. With its optimizer off, TorchScript inlines one level at a time."""
    graph, before = script.inlined_graph, None
    while (graph.findAllNodes("prim::CallMethod") or graph.findAllNodes("prim::CallFunction")) and str(graph) != before:
        before = str(graph)
        torch._C._jit_pass_inline(graph)
    return graph


def has_member(module: Any, name: str) -> bool:
    """Tell whether a script module's attribute is one that TorchScript holds."""
    held = vars(module).get("_c")
    return held is not None and bool(held.hasattr(name) or held._has_method(name))


# What translations call


def untranslated(what: str) -> Any:
    raise NotImplementedError(what)


def attribute(module: Any, name: str) -> Any:
    return module.getattr(name)


def of_type(value: Any, *classes: type) -> Any:
    return value if type(value) in classes else untranslated("an argument of another type")


def int64(number: int) -> int:
    return number if abs(number) < 1 << 63 else untranslated("an int that overflows")


_DTYPES = (  # by their numbers
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
    torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32,
    torch.bfloat16,
)  # fmt: skip

# Nodes that are one expression. `{all}` lists the operands.

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%", "pow": "**", "eq": "==",
    "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__and__": "&", "__or__": "|", "__xor__": "^",
    "__is__": "is", "__isnot__": "is not",
}  # fmt: skip
_ON_PYTHON_VALUES = {
    **{f"aten::{name}": f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{f"aten::{name}": f"math.{name}({{all}})" for name in "sqrt exp log sin cos tanh floor ceil".split()},
    **{f"aten::{name}": f"{{0}}.{name}()" for name in "dim numel item is_floating_point is_contiguous".split()},
    **{f"aten::{name}": f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    **{f"prim::{name}": f"{{0}}.{name}" for name in "device is_cuda is_cpu is_nested is_sparse requires_grad".split()},
    # Where a NaN leaves the order open, Python takes the first operand and TorchScript the second.
    **{f"prim::{name}": f"{name}({{backwards}})" for name in ("min", "max")},
    **dict.fromkeys(["aten::Int", "aten::IntImplicit"], "int({0})"),
    **dict.fromkeys(["aten::Float", "aten::FloatImplicit"], "float({0})"),
    **dict.fromkeys(["prim::unchecked_cast", "prim::unchecked_unwrap_optional"], "{0}"),
    **dict.fromkeys(["aten::__getitem__", "prim::TupleIndex"], "{0}[{1}]"),
    "aten::neg": "-{0}",
    "aten::__not__": "not {0}",
    "aten::__contains__": "{1} in {0}",
    "aten::__range_length": "len(range({all}))",
    "aten::__derive_index": "{1} + {0} * {2}",
    "aten::Bool": "bool({0})",
    "aten::ScalarImplicit": "{0}.item()",
    "aten::len": "len({0})",
    "aten::list": "list({0})",
    "aten::slice": "{0}[{1}:{2}:{3}]",
    "aten::get": "{0}.get({rest})",
    "aten::size": "{0}.size({rest})",
    "aten::stride": "{0}.stride({rest})",
    "aten::is_grad_enabled": "torch.is_grad_enabled()",
    "aten::is_autocast_enabled": "False",  # or else nothing is traced
    "prim::abs": "abs({0})",
    "prim::shape": "{0}.shape",
    "prim::data": "{0}.data",
    "prim::dtype": "DTYPES.index({0}.dtype)",
    "prim::Uninitialized": "None",
    "prim::ListConstruct": "[{all}]",
    "prim::NumToTensor": "torch.full((), {0}, dtype={dtype}, device='cpu')",
}
_ON_FLOATS = {  # which Python rounds in another way
    "aten::floordiv": "float(math.floor({0} / {1}))",
    "aten::remainder": "math.fmod({1} + math.fmod({0}, {1}), {1})",
}
_MAY_OVERFLOW = frozenset(f"aten::{name}" for name in "add sub mul pow Int floor ceil".split())
_ON_BYTES = frozenset("aten::len aten::list aten::slice aten::__getitem__".split())  # of a string, not its characters
_MUTATIONS = {
    **{f"aten::{name}": f"{{0}}.{name}({{rest}})" for name in ("append", "extend", "insert", "reverse", "clear")},
    "aten::_set_item": "{0}[{1}] = {2}",
}
_DISPLAYS = ("prim::ListConstruct", "prim::DictConstruct")
# Python gives another type for these: in TorchScript `2 ** 3` is a float, and sizes are a list.
_OF_OTHER_TYPES = frozenset("aten::pow aten::size aten::stride prim::shape prim::min prim::max".split())
_RESULT_TYPES = {"FloatType": "float", "ListType": "list"}
_NUMBER_DTYPES = {"IntType": "torch.int64", "FloatType": "torch.float64", "BoolType": "torch.bool"}
# `torch.jit.trace` writes arithmetic on sizes in 0-d tensors.
_ON_SIZES = {"aten::add": "+", "aten::sub": "-", "aten::mul": "*", "aten::floor_divide": "//", "aten::remainder": "%"}


def _converted(value: str, kind: Any) -> str:
    """Convert an argument as TorchScript does, which copies lists and dicts."""
    inner = kind.containedTypes()
    match kind.kind():
        case "TensorType":
            return f"of_type({value}, torch.Tensor, torch.nn.Parameter)"
        case "FloatType":
            return f"float(of_type({value}, float, int))"
        case "IntType" | "BoolType" | "StringType":
            return f"of_type({value}, {kind.annotation_str})"
        case "NumberType":
            return f"of_type({value}, int, float)"
        case "NoneType":
            return f"of_type({value}, type(None))"
        case "DeviceObjType":
            return f"of_type({value}, torch.device)"
        case "OptionalType":
            return f"(None if {value} is None else {_converted(value, inner[0])})"
        case "ListType":
            return f"[{_converted('each', inner[0])} for each in of_type({value}, list, tuple, torch.Size)]"
        case "DictType":
            pair = f"{_converted('key', inner[0])}: {_converted('each', inner[1])}"
            return f"{{{pair} for key, each in of_type({value}, dict).items()}}"
        case "TupleType":
            items = tuple_of(_converted(f"{value}[{at}]", each) for at, each in enumerate(inner))
            return f"({items} if len(of_type({value}, tuple)) == {len(inner)} else untranslated('another tuple'))"
    return f"untranslated({f'an argument of the type {kind}'!a})"


def _has_container(kind: Any) -> bool:
    return kind.kind() in ("ListType", "DictType") or (
        kind.kind() != "ClassType" and any(map(_has_container, kind.containedTypes()))
    )


class _Writer:
    def __init__(self) -> None:
        self.constants: list[Tensor] = []
        self.names: dict[int, str] = {}
        self.sizes: dict[int, str] = {}  # the int that a 0-d tensor holds, where the graph does nothing else with it
        self.reads_containers = False  # of a module, of which Python gets only copies

    def function(self, graph: Any, schema: Any) -> str:
        """The parameters' own names could hide globals, so they belong to an outer function."""
        self.reads_containers = any(
            _has_container(each.output().type()) for each in graph.findAllNodes("prim::GetAttr")
        )
        parameters, names, body = [], [], []
        for position, (value, argument) in enumerate(zip(graph.inputs(), schema.arguments, strict=True)):
            name = argument.name if is_name(argument.name) else f"_given{position}"
            default = f"={self.constant(argument.default_value)}" if argument.has_default_value() else ""
            parameters += ["*"] * (argument.kwarg_only and "*" not in parameters) + [name + default]
            is_owner = not position and value.type().kind() == "ClassType"
            body += [] if is_owner else [f"{self.name(value)} = {_converted(self.name(value), argument.type)}"]
            names.append(name)
        body += [*self.block(graph), f"return {self.tuple(graph.outputs())}[0]"]
        inner = function("_graph", map(self.name, graph.inputs()), body)
        return inner + function("script", parameters, [f"return _graph({', '.join(names)})"])

    def name(self, value: Any) -> str:
        return self.names.setdefault(value.unique(), f"_v{len(self.names)}")

    def use(self, value: Any) -> str:
        if (size := self.sizes.get(value.unique())) is None:
            return self.name(value)
        return f"torch.full((), {size}, dtype=torch.int64, device='cpu')"

    def tuple(self, values: Any) -> str:
        return tuple_of(map(self.use, values))

    def targets(self, values: Any) -> str:
        return tuple_of(map(self.name, values))

    def constant(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self.constants.append(value)
            return f"constants[{len(self.constants) - 1}]"
        if isinstance(value, (list, tuple)):
            items = list(map(self.constant, value))
            return f"[{', '.join(items)}]" if isinstance(value, list) else tuple_of(items)
        is_literal = value is None or isinstance(value, (int, float, str, torch.device))
        return literal(value) if is_literal else "untranslated('a constant of such a type')"

    def block(self, nodes: Any) -> Lines:
        return [line for node in nodes.nodes() for line in self.statement(node)]

    def statement(self, node: Node) -> Lines:
        kind, inputs, outputs = node.kind(), list(node.inputs()), list(node.outputs())
        if kind == "prim::If":
            branches = (self.branch(each, outputs) for each in node.blocks())
            return [*block(f"if {self.use(inputs[0])}", next(branches)), *block("else", next(branches))]
        if kind == "prim::Loop":
            return self.loop(node, *inputs)
        if kind == "prim::RaiseException":
            return ["raise RuntimeError"]
        if kind == "aten::format" and all(use.user.kind() == "prim::RaiseException" for use in outputs[0].uses()):
            return []
        if kind in _MUTATIONS and not (self.reads_containers and inputs[0].node().kind() not in _DISPLAYS):
            results = [f"{self.name(each)} = {self.use(inputs[0])}" for each in outputs]
            return [self.fill(_MUTATIONS[kind], inputs), *results]
        if (size := self.size(kind, inputs, outputs)) is not None:
            self.sizes[outputs[0].unique()] = self.name(outputs[0])
            return [f"{self.name(outputs[0])} = {size}"]
        expression = self.expression(node, kind, inputs, outputs) or f"untranslated({f'`{kind}`'!a})"
        is_unpacked = len(outputs) > 1 or kind.endswith(("Unpack", "Chunk"))
        if not (outputs or is_unpacked):
            return [expression]
        return [f"{self.targets(outputs) if is_unpacked else self.name(outputs[0])} = {expression}"]

    def branch(self, body: Any, results: Sequence[Any]) -> Lines:
        return [*self.block(body), f"{self.targets(results)} = {self.tuple(body.outputs())}"]

    def loop(self, node: Node, count: Any, condition: Any, *carried: Any) -> Lines:
        (body,) = node.blocks()
        turn, *states = body.inputs()
        goes_on, *results = body.outputs()
        state, index, flag = self.targets(states), self.name(turn), f"{self.name(turn)}_goes_on"
        lines = [*self.block(body), f"{state} = {self.tuple(results)}"]
        if condition.toIValue() is True and goes_on.toIValue() is True:
            repeated = block(f"for {index} in range({self.use(count)})", lines)
        else:
            lines = [*lines[:-1], f"{index}, {flag}, {state} = {index} + 1, {self.use(goes_on)}, {self.tuple(results)}"]
            header = f"while {flag} and {index} < {self.use(count)}"
            repeated = [f"{index}, {flag} = 0, {self.use(condition)}", *block(header, lines)]
        return [f"{state} = {self.tuple(carried)}", *repeated, f"{self.targets(node.outputs())} = {state}"]

    def size(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> str | None:
        """Return an expression for the int in a node's result, if that is a size in a tensor."""
        if len(outputs) != 1 or outputs[0].type().kind() != "TensorType":
            return None
        if any(use.user.kind().endswith("_") for use in outputs[0].uses()):
            return None
        if kind == "prim::NumToTensor":
            return self.use(inputs[0]) if inputs[0].type().kind() == "IntType" else None
        ints = list(map(self.int_in, inputs))
        if kind in _ON_SIZES and None not in ints and ints[2:] in ([], ["1"]) and inputs[0].unique() in self.sizes:
            return f"{ints[0]} {_ON_SIZES[kind]} {ints[1]}"
        return None

    def int_in(self, value: Any) -> str | None:
        held = value.toIValue()
        if isinstance(held, Tensor) and held.dtype is torch.int64 and not held.dim():
            held = int(held)
        return str(held) if type(held) is int else self.sizes.get(value.unique())

    def expression(self, node: Node, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> str | None:
        result = outputs[0].type() if outputs else None
        match kind:
            case "prim::Constant":
                is_function = result is not None and result.kind() == "FunctionType"  # of a call that is inlined
                return "None" if is_function else self.constant(outputs[0].toIValue())
            case "prim::GetAttr":
                return f"attribute({self.use(inputs[0])}, {node.s('name')!a})"
            case "prim::TupleConstruct":
                return self.tuple(inputs) if result is not None and result.annotation_str.startswith("Tuple[") else None
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return self.use(inputs[0])
            case "prim::DictConstruct":
                return f"dict([{', '.join(map(self.tuple, zip(inputs[::2], inputs[1::2])))}])"
            case "prim::ConstantChunk":
                return f"{self.use(inputs[0])}.chunk({node.i('chunks')}, {node.i('dim')})"
            case "aten::Int" | "aten::ScalarImplicit" | "aten::IntImplicit" if inputs[0].unique() in self.sizes:
                return self.sizes[inputs[0].unique()]
        if (call := self.operator(node, inputs)) is not None or kind not in _ON_PYTHON_VALUES:
            return call
        return self.on_python_values(kind, inputs, outputs[0].type().kind())

    def on_python_values(self, kind: str, inputs: Sequence[Any], result: str) -> str | None:
        first = str(inputs[0].type()) if inputs else ""
        if kind in ("aten::eq", "aten::ne") and "Tensor" in first:  # Python compares lists otherwise
            return None
        if (kind in _ON_BYTES and first == "str") or (kind == "aten::is_contiguous" and len(inputs) > 1):
            return None
        if kind in _ON_FLOATS and result != "IntType":
            return self.fill(_ON_FLOATS[kind], inputs) if result == "FloatType" else None
        filled = self.fill(_ON_PYTHON_VALUES[kind], inputs)
        if kind in _MAY_OVERFLOW and result == "IntType":
            return f"int64({filled})"
        convert = _RESULT_TYPES.get(result) if kind in _OF_OTHER_TYPES else None
        return f"{convert}({filled})" if convert else filled

    def operator(self, node: Node, inputs: Sequence[Any]) -> str | None:
        """Write a call of an operator that ATen has, and not only TorchScript's interpreter."""
        if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
            return None
        schema = torch._C.parse_schema(node.schema())
        qualified = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        gives_tensors = any("Tensor" in str(each.type) for each in schema.returns)
        if not (gives_tensors and torch._C._dispatch_has_kernel(qualified)):
            return None
        pairs = zip(schema.arguments, map(self.use, inputs), strict=True)
        operands = ", ".join(f"**{{{each.name!a}: {value}}}" if each.kwarg_only else value for each, value in pairs)
        return f"aten.{schema.name.removeprefix('aten::')}.{schema.overload_name or 'default'}({operands})"

    def fill(self, template: str, inputs: Sequence[Any]) -> str:
        operands = list(map(self.use, inputs))
        dtype = inputs and _NUMBER_DTYPES.get(inputs[0].type().kind(), "untranslated('a number of any type')")
        lists = {"all": operands, "rest": operands[1:], "backwards": operands[::-1]}
        return template.format(*operands, dtype=dtype, **{name: ", ".join(each) for name, each in lists.items()})
