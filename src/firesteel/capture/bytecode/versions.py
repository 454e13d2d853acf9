"""The expansion of each CPython opcode: a table for 3.11, then what each later version changes."""

import builtins
import dis
import enum
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from firesteel.capture.bytecode.instructions import Op
from firesteel.runtime.polyfills import operations
from firesteel.runtime.polyfills.operations import EXHAUSTED


@dataclass(slots=True)
class CPythonOp:
    """One CPython instruction, together with the neighbours that only qualify it."""

    name: str
    arg: int
    value: Any  # what `arg` stands for: a constant, a name, or the offset that a jump goes to
    line: int
    offset: int
    start: int  # the offset of the first of its prefixes
    names: tuple[str, ...] = ()  # the keywords of a call, or the attributes of a new function
    on_cell: bool = False  # its slot may hold a cell


class UndecodableError(Exception):
    """The code uses an instruction that has no decoding, so a call to it is left to CPython."""


class JumpGoal(enum.Enum):
    TARGET = enum.auto()  # where the CPython instruction jumps to
    NEXT = enum.auto()  # the CPython instruction after this one


class MicroOp(NamedTuple):
    op: Op
    arg: Any = None
    goal: JumpGoal | None = None


MicroOps = Sequence[MicroOp]
Expansion = MicroOps | Callable[[CPythonOp], MicroOps]

POP, NULL, GLOBALS = MicroOp(Op.POP), MicroOp(Op.NULL), MicroOp(Op.GLOBALS)
JUMP, RERAISE = MicroOp(Op.JUMP, goal=JumpGoal.TARGET), MicroOp(Op.RERAISE)
const, copy, swap, spread = (partial(MicroOp, op) for op in (Op.CONST, Op.COPY, Op.SWAP, Op.SPREAD))
jump_if, jump_unless = (partial(MicroOp, op, goal=JumpGoal.TARGET) for op in (Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT))


def build(kind: type, count: int) -> MicroOp:
    return MicroOp(Op.BUILD, (kind, count))


def apply(function: Callable[..., Any], count: int) -> MicroOp:
    return MicroOp(Op.APPLY, (function, count))


def with_arg(op: Op) -> Expansion:
    return lambda opcode: [MicroOp(op, opcode.arg)]


_ARITHMETIC = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()
_BINARY = [  # indexed by the argument of BINARY_OP
    *(getattr(operator, f"__{name}__") for name in _ARITHMETIC),
    *(getattr(operator, f"__i{name}__") for name in _ARITHMETIC),
    operator.getitem,
]
_COMPARISONS = dict(zip(dis.cmp_op, (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)))
_CONVERSIONS: dict[int, Callable[[Any], str]] = {1: str, 2: repr, 3: ascii}

_TRUTH = apply(operator.truth, 1)
_BRANCHES = {
    "TRUE": [_TRUTH, jump_if(True)],
    "FALSE": [_TRUTH, jump_if(False)],
    "NONE": [jump_if(None)],
    "NOT_NONE": [jump_unless(None)],
}
_VALUE_LAST = [swap(2), swap(3)]  # value, owner, key -> owner, key, value
_SET_ITEM = [*_VALUE_LAST, apply(operator.setitem, 3), POP]
_NEXT_ITEM = [copy(1), apply(operations.step, 1), copy(1)]
_SEND = [copy(2), swap(2), apply(operations.send_to, 2), spread(2)]
THROW_TO_DELEGATE = [copy(2), swap(2), apply(operations.throw_to, 2), spread(2)]


def _add_to(add: Callable[[Any, Any], None]) -> Expansion:
    """Hand the top of the stack to the container that is being built further down."""
    return lambda opcode: [copy(opcode.arg + 1), swap(2), apply(add, 2), POP]


def _merge_keywords(callee_depth: int) -> Expansion:
    merge = apply(operations.merge_keywords, 3)
    return lambda opcode: [copy(opcode.arg + 1), swap(2), copy(opcode.arg + 2 + callee_depth), merge, POP]


def _attribute(opcode: CPythonOp) -> MicroOps:
    return [const(opcode.value), apply(getattr, 2)]


def _super_attribute(opcode: CPythonOp) -> MicroOps:
    return [const(opcode.value), const(bool(opcode.arg & 2)), apply(operations.super_attribute, 5)]


def _global(opcode: CPythonOp) -> MicroOps:
    return [MicroOp(Op.LOAD_GLOBAL, opcode.value)]


def _maybe_callee(load: Callable[[CPythonOp], MicroOps], add_null: MicroOps) -> Expansion:
    """The low bit of the argument asks for both callee slots of a call."""
    return lambda opcode: [*load(opcode), *(add_null if opcode.arg & 1 else ())]


def _raise(opcode: CPythonOp) -> MicroOps:
    if opcode.arg:
        return [apply(operations.throw, opcode.arg), RERAISE]
    return [MicroOp(Op.HANDLED), apply(operations.throw_again, 1), RERAISE]


def _format_value(opcode: CPythonOp) -> MicroOps:
    has_spec = bool(opcode.arg & 4)
    if convert := _CONVERSIONS.get(opcode.arg & 3):
        return [*([] if has_spec else [const("")]), const(convert), apply(operations.format_converted, 3)]
    return [apply(format, 1 + has_spec)]


def _unpack_starred(opcode: CPythonOp) -> MicroOps:
    after, before = divmod(opcode.arg, 256)
    return [const(before), const(after), apply(operations.unpack_starred, 3), spread(before + 1 + after)]


PYTHON_3_11: Mapping[str, Expansion] = {
    "NOP": [],
    "RESUME": [],
    # The stack, locals and globals
    "LOAD_CONST": lambda opcode: [const(opcode.value)],
    "LOAD_ASSERTION_ERROR": [const(AssertionError)],
    "LOAD_BUILD_CLASS": [const(builtins.__build_class__)],
    "PUSH_NULL": [NULL],
    "POP_TOP": [POP],
    "COPY": with_arg(Op.COPY),
    "SWAP": with_arg(Op.SWAP),
    "LOAD_FAST": with_arg(Op.LOAD),
    "STORE_FAST": with_arg(Op.STORE),
    "DELETE_FAST": with_arg(Op.DELETE),
    "MAKE_CELL": with_arg(Op.MAKE_CELL),
    "LOAD_CLOSURE": with_arg(Op.LOAD_RAW),
    "LOAD_DEREF": with_arg(Op.LOAD_CELL),
    "STORE_DEREF": with_arg(Op.STORE_CELL),
    "DELETE_DEREF": lambda opcode: [MicroOp(Op.LOAD_CELL, opcode.arg), POP, NULL, MicroOp(Op.STORE_CELL, opcode.arg)],
    "LOAD_GLOBAL": lambda opcode: [*([NULL] if opcode.arg & 1 else ()), *_global(opcode)],
    "STORE_GLOBAL": lambda opcode: [GLOBALS, const(opcode.value), *_SET_ITEM],
    "DELETE_GLOBAL": lambda opcode: [GLOBALS, const(opcode.value), apply(operations.delete_global, 2), POP],
    "IMPORT_NAME": lambda opcode: [const(opcode.value), GLOBALS, apply(operations.import_name, 4)],
    "IMPORT_FROM": lambda opcode: [copy(1), const(opcode.value), apply(operations.import_from, 2)],
    # Attributes, items and operators
    "LOAD_ATTR": _attribute,
    "LOAD_METHOD": lambda opcode: [*_attribute(opcode), NULL, swap(2)],
    "STORE_ATTR": lambda opcode: [const(opcode.value), *_VALUE_LAST, apply(setattr, 3), POP],
    "DELETE_ATTR": lambda opcode: [const(opcode.value), apply(delattr, 2), POP],
    "BINARY_SUBSCR": [apply(operator.getitem, 2)],
    "STORE_SUBSCR": _SET_ITEM,
    "DELETE_SUBSCR": [apply(operator.delitem, 2), POP],
    "UNARY_POSITIVE": [apply(operator.pos, 1)],
    "UNARY_NEGATIVE": [apply(operator.neg, 1)],
    "UNARY_INVERT": [apply(operator.invert, 1)],
    "UNARY_NOT": [apply(operator.not_, 1)],
    "BINARY_OP": lambda opcode: [apply(_BINARY[opcode.arg], 2)],
    "COMPARE_OP": lambda opcode: [apply(_COMPARISONS[opcode.value], 2)],
    "IS_OP": lambda opcode: [apply(operator.is_not if opcode.arg else operator.is_, 2)],
    "CONTAINS_OP": lambda opcode: [swap(2), apply(operations.lacks if opcode.arg else operator.contains, 2)],
    # Containers and strings
    "BUILD_TUPLE": lambda opcode: [build(tuple, opcode.arg)],
    "BUILD_LIST": lambda opcode: [build(list, opcode.arg)],
    "BUILD_SLICE": lambda opcode: [build(slice, opcode.arg)],
    "BUILD_SET": lambda opcode: [apply(operations.build_set if opcode.arg else set, opcode.arg)],
    "BUILD_MAP": lambda opcode: [apply(operations.build_dict if opcode.arg else dict, 2 * opcode.arg)],
    "BUILD_CONST_KEY_MAP": lambda opcode: [apply(operations.build_dict_with_keys, opcode.arg + 1)],
    "BUILD_STRING": lambda opcode: [build(tuple, opcode.arg), const(""), swap(2), apply(str.join, 2)],
    "FORMAT_VALUE": _format_value,
    "LIST_APPEND": _add_to(list.append),
    "LIST_EXTEND": _add_to(operations.extend_list),
    "LIST_TO_TUPLE": [apply(tuple, 1)],
    "SET_ADD": _add_to(set.add),
    "SET_UPDATE": _add_to(set.update),
    "MAP_ADD": lambda opcode: [copy(opcode.arg + 2), swap(3), swap(2), apply(operator.setitem, 3), POP],
    "DICT_UPDATE": _add_to(operations.update_dict),
    "DICT_MERGE": _merge_keywords(callee_depth=2),
    "UNPACK_SEQUENCE": lambda opcode: [const(opcode.arg), apply(operations.unpack, 2), spread(opcode.arg)],
    "UNPACK_EX": _unpack_starred,
    # Calls
    "CALL": lambda opcode: [MicroOp(Op.CALL, (opcode.arg, opcode.names))],
    "CALL_FUNCTION_EX": lambda opcode: [MicroOp(Op.CALL_STAR, bool(opcode.arg & 1))],
    "MAKE_FUNCTION": lambda opcode: [MicroOp(Op.MAKE_FUNCTION, opcode.names)],
    "RETURN_VALUE": [MicroOp(Op.RETURN)],
    # Branches and loops
    "JUMP_FORWARD": [JUMP],
    "JUMP_BACKWARD": [JUMP],
    "JUMP_BACKWARD_NO_INTERRUPT": [JUMP],
    **{f"POP_JUMP_{way}_IF_{test}": ops for way in ("FORWARD", "BACKWARD") for test, ops in _BRANCHES.items()},
    "JUMP_IF_TRUE_OR_POP": [copy(1), _TRUTH, jump_if(True), POP],
    "JUMP_IF_FALSE_OR_POP": [copy(1), _TRUTH, jump_if(False), POP],
    "GET_ITER": [apply(operations.loop_over, 1)],
    "FOR_ITER": [*_NEXT_ITEM, jump_unless(EXHAUSTED, goal=JumpGoal.NEXT), POP, POP, JUMP],
    # Generators
    "YIELD_VALUE": [MicroOp(Op.YIELD)],
    "GET_YIELD_FROM_ITER": [apply(operations.loop_over, 1)],
    "SEND": [*_SEND, jump_if(False, goal=JumpGoal.NEXT), swap(2), POP, JUMP],
    # Exceptions and `with`
    "RAISE_VARARGS": _raise,
    "RERAISE": [RERAISE],
    "PUSH_EXC_INFO": [MicroOp(Op.HANDLED), swap(2), copy(1), MicroOp(Op.SET_HANDLED)],
    "POP_EXCEPT": [MicroOp(Op.SET_HANDLED)],
    "CHECK_EXC_MATCH": [copy(2), swap(2), apply(operations.exception_matches, 2)],
    "BEFORE_WITH": [apply(operations.enter_context, 1), spread(2)],
    "WITH_EXCEPT_START": [copy(4), copy(2), apply(operations.exit_context, 2)],
    # `match`
    "GET_LEN": [copy(1), apply(len, 1)],
    "MATCH_SEQUENCE": [copy(1), const(operations.SEQUENCE_FLAG), apply(operations.has_flag, 2)],
    "MATCH_MAPPING": [copy(1), const(operations.MAPPING_FLAG), apply(operations.has_flag, 2)],
    "MATCH_KEYS": [copy(2), copy(2), apply(operations.match_keys, 2)],
    "MATCH_CLASS": lambda opcode: [const(opcode.arg), apply(operations.match_class, 4)],
}

STOP_ITERATION_INTRINSIC = 3
_INTRINSICS: dict[int, MicroOps] = {
    STOP_ITERATION_INTRINSIC: [],  # never reached: whoever runs a generator turns StopIteration into RuntimeError
    5: [apply(operator.pos, 1)],
    6: [apply(tuple, 1)],
}


def _intrinsic(opcode: CPythonOp) -> MicroOps:
    if opcode.arg not in _INTRINSICS:
        raise UndecodableError("it declares type parameters or a type alias")
    return _INTRINSICS[opcode.arg]


PYTHON_3_12: Mapping[str, Expansion] = {
    **PYTHON_3_11,
    "LOAD_FAST_CHECK": with_arg(Op.LOAD),
    "LOAD_FAST_AND_CLEAR": lambda opcode: [MicroOp(Op.LOAD_RAW, opcode.arg), NULL, MicroOp(Op.STORE, opcode.arg)],
    "LOAD_ATTR": _maybe_callee(_attribute, [NULL, swap(2)]),
    "LOAD_SUPER_ATTR": _maybe_callee(_super_attribute, [NULL, swap(2)]),
    "BINARY_SLICE": [build(slice, 2), apply(operator.getitem, 2)],
    "STORE_SLICE": [build(slice, 2), *_SET_ITEM],
    "CALL_INTRINSIC_1": _intrinsic,
    "RETURN_CONST": lambda opcode: [const(opcode.value), MicroOp(Op.RETURN)],
    **{f"POP_JUMP_IF_{test}": ops for test, ops in _BRANCHES.items()},
    "FOR_ITER": [*_NEXT_ITEM, jump_if(EXHAUSTED)],
    "END_FOR": [POP, POP],
    "SEND": [*_SEND, jump_if(True)],
    "END_SEND": [swap(2), POP],
    "CLEANUP_THROW": [RERAISE],  # never reached: THROW_TO_DELEGATE handles what is thrown into a `yield from`
}


def _on_slots(*ops: Op) -> Expansion:
    """Expand an opcode on one slot, or a superinstruction, whose argument holds two."""

    def rule(opcode: CPythonOp) -> MicroOps:
        slots = divmod(opcode.arg, 16) if len(ops) == 2 else [opcode.arg]
        return [MicroOp(Op.LOAD_RAW if op is Op.LOAD and opcode.on_cell else op, slot) for op, slot in zip(ops, slots)]

    return rule


def _compare(opcode: CPythonOp) -> MicroOps:
    compare = _COMPARISONS[opcode.value]
    return [const(compare), apply(operations.holds, 3)] if opcode.arg & 16 else [apply(compare, 2)]


PYTHON_3_13: Mapping[str, Expansion] = {
    **PYTHON_3_12,
    "LOAD_FAST": _on_slots(Op.LOAD),
    "LOAD_FAST_LOAD_FAST": _on_slots(Op.LOAD, Op.LOAD),
    "STORE_FAST_LOAD_FAST": _on_slots(Op.STORE, Op.LOAD),
    "STORE_FAST_STORE_FAST": _on_slots(Op.STORE, Op.STORE),
    "LOAD_GLOBAL": _maybe_callee(_global, [NULL]),
    "LOAD_ATTR": _maybe_callee(_attribute, [NULL]),
    "LOAD_SUPER_ATTR": _maybe_callee(_super_attribute, [NULL]),
    "COMPARE_OP": _compare,
    "TO_BOOL": [_TRUTH],
    "POP_JUMP_IF_TRUE": [jump_if(True)],
    "POP_JUMP_IF_FALSE": [jump_if(False)],
    "END_FOR": [POP],
    "CONVERT_VALUE": lambda opcode: [apply(_CONVERSIONS[opcode.arg], 1)],
    "FORMAT_SIMPLE": [apply(format, 1)],
    "FORMAT_WITH_SPEC": [apply(format, 2)],
    "DICT_MERGE": _merge_keywords(callee_depth=3),
    "CALL_KW": PYTHON_3_11["CALL"],
}

_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_CONTEXT_METHODS = ("__enter__", "__exit__")

PYTHON_3_14: Mapping[str, Expansion] = {
    **PYTHON_3_13,
    "NOT_TAKEN": [],
    "LOAD_SMALL_INT": with_arg(Op.CONST),
    "LOAD_COMMON_CONSTANT": lambda opcode: [const(_COMMON_CONSTANTS[opcode.arg])],
    "LOAD_FAST_BORROW": _on_slots(Op.LOAD),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _on_slots(Op.LOAD, Op.LOAD),
    "POP_ITER": [POP],
    "CALL_FUNCTION_EX": [MicroOp(Op.CALL_STAR, True)],
    "LOAD_SPECIAL": lambda opcode: [const(_CONTEXT_METHODS[opcode.arg]), apply(operations.context_method, 2), NULL],
    "WITH_EXCEPT_START": [copy(5), copy(2), apply(operations.exit_context, 2)],
}

RULES = {(3, 11): PYTHON_3_11, (3, 12): PYTHON_3_12, (3, 13): PYTHON_3_13, (3, 14): PYTHON_3_14}
