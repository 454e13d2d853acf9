"""Reconstructs each kind of virtual object as a real one. None of the user's code runs: that was traced already."""

import contextvars
import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import cast

import torch

from firesteel.capture.builtins.classes import layout_of
from firesteel.capture.builtins.exceptions import VirtualTraceback
from firesteel.capture.builtins.iteration import CURSOR_TYPES, LAZY_TYPES, Cursor
from firesteel.capture.builtins.mappings import VIEWS
from firesteel.capture.builtins.operator_dispatch import Address
from firesteel.capture.builtins.standard_library import KeyWrapper
from firesteel.capture.bytecode import generator_protocol
from firesteel.capture.emit.epilogue import EpilogueWriter, builds
from firesteel.capture.interpreter import set_order, values
from firesteel.capture.interpreter.exits import Rewind
from firesteel.capture.interpreter.frames import DeadSlot
from firesteel.capture.interpreter.hash_tables import Table
from firesteel.capture.interpreter.storage import Items
from firesteel.capture.interpreter.stretches import OpenItems, Stretch
from firesteel.capture.interpreter.values import ABSENT, NONE, DeferredClass, Symbolic, Value, Virtual
from firesteel.capture.rolling.lists import StackedRows
from firesteel.capture.tensors.jagged import values as jagged
from firesteel.capture.tensors.models.overrides import BLOCKS
from firesteel.capture.tensors.models.sparse_rows import is_sparse
from firesteel.capture.tensors.models.torch_modes import InlinedCompile
from firesteel.capture.tensors.models.torch_nn import ATTENTION_PARAMETERS
from firesteel.capture.tensors.subclasses.instances import OUTLINE, TWIN, VIEWED
from firesteel.runtime.polyfills import iterators, stdlib
from firesteel.torch_api import overrides
from firesteel.torch_api.jagged import new_jagged, ragged_size


def _blank(writer: EpilogueWriter, value: Virtual, *args: str) -> str:
    new = f"{writer.refer_to(layout_of(value.cls))}.__new__"
    return writer.define(value, f"{new}({', '.join([writer.refer_to(value.cls), *args])})")


def _fill(writer: EpilogueWriter, value: Virtual, *skipped: str) -> str:
    name = writer.built[value]
    for field, item in list(value.fields.items()):
        if field not in ("__dict__", *skipped) and item is not ABSENT:
            writer.lines.append(f"write_field({name}, {field!a}, {writer.name(item)})")
    writer.fill_attributes(value)
    return name


def _is_flat(writer: EpilogueWriter, items: list[Value]) -> bool:
    """Whether these can be named at once, with no chance that one leads back to their container."""
    return all(type(item) is not Virtual or item in writer.built for item in items)


@builds(object)
def build_object(writer: EpilogueWriter, value: Virtual) -> str:
    _blank(writer, value)
    return _fill(writer, value)


@builds(torch.Tensor)
def build_tensor(writer: EpilogueWriter, value: Virtual) -> str:
    """Build an instance of a subclass. Only torch can tie a view of a wrapper to a base that the program sees too."""
    cls, fields = writer.refer_to(value.cls), value.fields
    if is_sparse(value):
        writer.tracer.make_for_real(value)
    if jagged.VALUES in fields:
        writer.define(value, f"{writer.refer_to(new_jagged)}({writer.names(map(fields.__getitem__, jagged.FIELDS))})")
        return _fill(writer, value, *jagged.FIELDS)
    if TWIN in fields:
        twin = cast(Symbolic, fields[TWIN])
        is_detached = twin.node.target == "detach" and not twin.example.requires_grad
        maker = writer.refer_to(overrides.detached_as if is_detached else overrides.retyped)
        writer.define(value, f"{maker}({writer.name(twin)}, {cls})")
        return _fill(writer, value, TWIN)
    base = fields.get(VIEWED, value)
    relatives = [each for each in writer.built if type(each) is Virtual and each.fields.get(VIEWED, each) is base]
    if relatives or type(base) is not Virtual:
        writer.tracer.make_for_real(value if VIEWED in fields else relatives[0])
    writer.define(value, f"{writer.refer_to(overrides.new_wrapper)}({cls}, {writer.name(fields[OUTLINE])})")
    return _fill(writer, value, OUTLINE, VIEWED)


@builds(BaseException)
def build_error(writer: EpilogueWriter, value: Virtual) -> str:
    name = _blank(writer, value)
    layout = writer.refer_to(layout_of(value.cls))
    writer.lines.append(f"{layout}.__init__({name}, *{writer.name(value.fields['args'])})")
    return _fill(writer, value, "args")


@builds(tuple)
def build_tuple(writer: EpilogueWriter, value: Virtual) -> str:
    items = f"({writer.names(writer.tracer.items(value).all())})"
    if value in writer.built or value.cls is tuple:
        return writer.define(value, items)
    if value.cls is torch.Size or hasattr(value.cls, "n_sequence_fields"):  # which `tuple.__new__` refuses
        return writer.define(value, f"{writer.refer_to(value.cls)}({items})")
    _blank(writer, value, items)
    return _fill(writer, value)


def _rows(writer: EpilogueWriter, stretch: Stretch) -> str:
    """Return an expression for the items that a rolled loop has added to a list: a copy of each row of its stack."""
    rows = stretch.rows
    if not isinstance(rows, StackedRows) or not rows.may_escape(stretch):
        rows.give_up()
    return f"copy_rows({writer.names([rows.stacks[0], rows.last[0] or NONE])})[::{stretch.step}]"


@builds(list, deque)
def build_list(writer: EpilogueWriter, value: Virtual) -> str:
    if isinstance(value.content, OpenItems) and value.cls is list:
        name = writer.define(value, "[]")
        for part in value.content.parts:
            items_of_part = f"[{writer.name(part)}]" if isinstance(part, Value) else _rows(writer, part)
            writer.lines.append(f"{name} += {items_of_part}")
        return name
    items, base = writer.tracer.items(value).all(), writer.refer_to(list if issubclass(value.cls, list) else deque)
    if value.cls is list and _is_flat(writer, items):
        return writer.define(value, f"[{writer.names(items)}]")
    name = _blank(writer, value)
    limit = f", {writer.name(value.fields['maxlen'])}" if "maxlen" in value.fields else ""
    writer.lines.append(f"{base}.__init__({name}, ({writer.names(items)}){limit})")
    return _fill(writer, value, "maxlen")


def _check_keys(writer: EpilogueWriter, table: Table) -> None:
    """Rewind if building a table would run its keys' own `__hash__` or `__eq__` on state that has since changed."""
    if table.traced_since is not None and (writer.tracer.edited or writer.env.writes):
        raise Rewind(table.traced_since)


@builds(dict, OrderedDict, defaultdict)
def build_dict(writer: EpilogueWriter, value: Virtual) -> str:
    _check_keys(writer, writer.tracer.table(value))
    if (owner := value.fields.get("owner")) is not None:
        return writer.define(value, f"read_field({writer.name(owner)}, '__dict__')")
    entries = writer.tracer.table(value).entries()
    if value.cls is dict and _is_flat(writer, [part for entry in entries for part in entry]):
        return writer.define(value, f"{{{', '.join(f'{writer.name(k)}: {writer.name(v)}' for k, v in entries)}}}")
    name, base = _blank(writer, value), writer.refer_to(OrderedDict if issubclass(value.cls, OrderedDict) else dict)
    for key, item in entries:
        writer.lines.append(f"{base}.__setitem__({name}, {writer.name(key)}, {writer.name(item)})")
    return _fill(writer, value)


@builds(set, frozenset)
def build_set(writer: EpilogueWriter, value: Virtual) -> str:
    _check_keys(writer, writer.tracer.table(value))
    if writer.building.count(value) > 1:  # a member leads back to it
        writer.tracer.make_for_real(value)
    program, result, inputs = set_order.recipe_for(writer.tracer, value)
    writer.define(value, f"{writer.refer_to(stdlib.replay)}({program}, {result}, {writer.names(inputs)})")
    return _fill(writer, value)


@builds(*VIEWS)
def build_view(writer: EpilogueWriter, view: Virtual) -> str:
    base, part = VIEWS[view.cls]
    mapping = view.fields["mapping"]
    owner = base if writer.env.is_instance(mapping, dict) else types.MappingProxyType
    return writer.define(view, f"{writer.refer_to(owner)}.{part}({writer.name(mapping)})")


@builds(types.MappingProxyType)
def build_proxy(writer: EpilogueWriter, proxy: Virtual) -> str:
    if "owner" in proxy.fields:
        return writer.define(proxy, f"vars({writer.name(proxy.fields['owner'])})")
    return writer.define(proxy, f"{writer.refer_to(proxy.cls)}({writer.name(proxy.fields['mapping'])})")


@builds(types.CellType)
def build_cell(writer: EpilogueWriter, cell: Virtual) -> str:
    name = writer.define(cell, f"{writer.refer_to(types.CellType)}()")
    if (content := cell.fields["cell_contents"]) is not ABSENT:
        writer.lines.append(f"{name}.cell_contents = {writer.name(content)}")
    return name


@builds(types.FunctionType)
def build_function(writer: EpilogueWriter, function: Virtual) -> str:
    code, scope, closure = (writer.name(function.fields[name]) for name in ("__code__", "__globals__", "__closure__"))
    if function in writer.built:  # it is in its own closure
        return writer.built[function]
    writer.define(function, f"{writer.refer_to(types.FunctionType)}({code}, {scope}, None, None, {closure})")
    unset = [name for name in ("__defaults__", "__kwdefaults__") if writer.env.is_object(function.fields[name], None)]
    return _fill(writer, function, "__code__", "__globals__", "__builtins__", "__closure__", *unset)


@builds(types.BuiltinMethodType)
def build_built_in_method(writer: EpilogueWriter, method: Virtual) -> str:
    function, receiver = method.fields["__func__"], method.fields["__self__"]
    on_class = writer.env.type_of(function) is types.ClassMethodDescriptorType
    name = writer.name(receiver)
    binding = f"None, {name}" if on_class else f"{name}, type({name})"
    return writer.define(method, f"{writer.name(function)}.__get__({binding})")


@builds(functools.partial)
def build_partial(writer: EpilogueWriter, partial: Virtual) -> str:
    function, args, keywords = (writer.name(partial.fields[name]) for name in ("func", "args", "keywords"))
    _blank(writer, partial, function, f"*{args}", f"**{keywords}")
    return _fill(writer, partial, "func", "args", "keywords")


@builds(KeyWrapper)
def build_key(writer: EpilogueWriter, key: Virtual) -> str:
    wrapper = f"{writer.refer_to(functools.cmp_to_key)}({writer.name(key.fields['compare'])})"
    return writer.define(key, f"{wrapper}({writer.name(key.fields['obj'])})" if "obj" in key.fields else wrapper)


@builds(DeadSlot)
def build_dead_slot(writer: EpilogueWriter, slot: Virtual) -> str:
    """Build nothing for a dead slot, but keep alive the real objects that it leads to."""
    loose = writer.tracer.lifetimes.loose
    real = [value for value in values.held_by([slot.fields["of"]]) if value in writer.built or value in loose]
    kept = [value for value in real if type(value) is not Symbolic or not values.is_plain(value.cls)]
    return f"({writer.names(kept)})" if len(kept) > 1 else writer.name(kept[0] if kept else NONE)


@builds(DeferredClass)
def build_class(writer: EpilogueWriter, cls: Virtual) -> str:
    writer.tracer.retrace.used_classes.add(writer.tracer.constant(cls.fields["code"]))
    writer.tracer.retrace.restart()


@builds(*CURSOR_TYPES)
def build_cursor(writer: EpilogueWriter, iterator: Virtual) -> str:
    """Step a fresh iterator to the same position, if its container is by now as the program left it."""
    cursor = cast(Cursor, iterator.content)
    storage = cursor.storage
    is_edited = storage.version != cursor.version
    has_shrunk = is_edited and isinstance(storage, Items) and cursor.position and len(storage.all()) < cursor.position
    may_have_grown = is_edited and cursor.has_ended
    if cursor.is_stale or has_shrunk or may_have_grown or not writer.is_up_to_date(cursor.container, storage):
        writer.tracer.make_for_real(iterator)
    fresh = f"{writer.refer_to(cursor.start)}({writer.name(cursor.owner)})"
    steps = f"{writer.name(cursor.rolled)} + " if cursor.rolled else ""
    steps += str(cursor.position + cursor.has_ended)
    return writer.define(iterator, f"{writer.refer_to(stdlib.advanced)}({fresh}, {steps})")


@builds(*LAZY_TYPES, iterators.GroupBy, *BLOCKS, InlinedCompile, *ATTENTION_PARAMETERS)
def build_lazy(writer: EpilogueWriter, value: Virtual) -> str:
    """Have CPython make the object where the program does, since no call puts a real one into a given state."""
    writer.tracer.make_for_real(value)


@builds(contextvars.Token)
def build_token(writer: EpilogueWriter, token: Virtual) -> str:
    variable = writer.name(token.fields["var"])
    name = writer.define(token, f"{variable}.set({writer.name(token.fields['new'])})")
    if "was_reset" in token.fields:
        writer.lines.append(f"{variable}.reset({name})")
    return name


# The types that are built by one expression over their fields. `{cls}` is the class, or else its maker.
MAKERS: dict[type, object] = {types.GeneratorType: generator_protocol.real_generator, jagged.RaggedSize: ragged_size}
EXPRESSIONS: dict[type, str] = {
    types.MethodType: "{cls}({__func__}, {__self__})",
    types.GeneratorType: "{cls}({state}, {__name__}, {__qualname__})",
    slice: "slice({start}, {stop}, {step})",
    super: "super({__thisclass__}, {__self__})",
    operator.itemgetter: "{cls}(*{arguments})",
    operator.attrgetter: "{cls}(*{arguments})",
    operator.methodcaller: "{cls}(*{arguments}, **{keywords})",
    jagged.RaggedSize: "{cls}({offsets})",
    Address: "id({of})",
    VirtualTraceback: "{of}.__traceback__",
}


@builds(*EXPRESSIONS)
def build_by_expression(writer: EpilogueWriter, value: Virtual) -> str:
    template = EXPRESSIONS[value.cls]
    names = {field: writer.name(item) for field, item in value.fields.items() if f"{{{field}}}" in template}
    maker = writer.refer_to(MAKERS.get(value.cls, value.cls)) if "{cls}" in template else ""
    return writer.define(value, template.format(cls=maker, **names))
