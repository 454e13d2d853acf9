"""The static checker accepts a sound program, and finds each kind of fault that is planted in it."""

from dataclasses import replace

import pytest
import torch
from loop_harness import compiled, only

import firesteel
from firesteel.loops import ir, lowering
from firesteel.loops.ir.contraction import Attention, Matmul
from firesteel.loops.ir.index import Symbol
from firesteel.loops.ir.validate import InvalidProgramError, validate

F32, F16, I64, BOOL = torch.float32, torch.float16, torch.int64, torch.bool
ARENA, FRESH = ir.Storage.ARENA, ir.Storage.FRESH
i, j, k = Symbol("i0", 4), Symbol("j0", 8), Symbol("k0", 8)
a, b, c = (ir.Value(number, F32) for number in range(3))
whole, flag, half = ir.Value(3, I64), ir.Value(4, BOOL), ir.Value(5, F16)
LOAD, STORE = ir.Load(a, 0, 8 * i), ir.Store(1, i, a)
ROW = ir.Load(a, 0, 8 * i + j)


def buffer(name, storage, *sizes, dtype=F32):
    strides = torch.empty(sizes, device="meta").stride()
    return ir.Buffer(name, storage, dtype, torch.device("cpu"), sizes, strides)


X, Y = buffer("x", ir.Storage.INPUT, 4, 8), buffer("y", FRESH, 4)
T, U = buffer("t", ARENA, 32), buffer("u", ARENA, 32)


def launch(*body, source=X, result=Y, offset=0, loops=(i,), scalars=(), names=()):
    kernel = ir.Kernel((ir.Parameter(F32, False), ir.Parameter(F32, True)), scalars, loops, body)
    return ir.Launch(kernel, (ir.Pointer(source, offset), ir.Pointer(result)), names)


def copy(source, result):
    return launch(ir.Load(a, 0, i), STORE, source=source, result=result)


def program(*steps, inputs=(X,), outputs=(Y,), offsets={"t": 0, "u": 128}, arena=256):
    return ir.Program(inputs, steps, outputs, {}, offsets, arena)


def kernel(*body, **settings):
    return program(launch(*body, **settings))


def loop(*body, loops=(j,)):
    return ir.SerialLoop(loops, body)


def view(*sizes, strides=None, of=X):
    return ir.View(of, sizes, strides or torch.empty(sizes).stride())


def contract(*operands, kind=Matmul(), sizes=(4, 1), extra=()):
    loops = tuple(Symbol(f"i{axis}", size) for axis, size in enumerate(sizes))
    body = (ir.ContractionResult(a), *extra, ir.Store(0, loops[0], a))
    epilogue = ir.Launch(ir.Kernel((ir.Parameter(F32, True),), (), loops, body), (ir.Pointer(Y),), ())
    return program(ir.Contract(kind, operands, epilogue))


CHAIN = copy(X, T), copy(T, U), copy(U, Y)
UNDONE = replace(copy(X, Y), undo=copy(T, Y))
SOUND = {
    "sum": kernel(loop(ROW, ir.Reduce(b, "add", a)), ir.Store(1, i, b)),
    "reload": kernel(loop(ROW), loop(ir.Reload(b, a), ir.Reduce(c, "max", b)), ir.Store(1, i, c)),
    "gather": kernel(ir.IndexValue(whole, i), ir.IndirectIndex(k, whole), ir.Load(a, 0, 8 * i + k), STORE),
    "masked load beyond the end": kernel(ir.InRange(flag, i, None, 3), ir.Load(a, 0, 8 * i + 8, flag), STORE),
    "arena": program(*CHAIN),
    "a slot used twice": program(copy(X, T), copy(T, Y), copy(X, U), copy(U, Y), offsets={"t": 0, "u": 0}),
    "torch.empty": program(copy(replace(T, undefined=True), Y)),
    "matmul": contract(view(4, 8), view(8, 1)),
}
FAULTS = {
    "not in scope": [
        kernel(STORE, LOAD),
        kernel(loop(ROW), STORE),
        kernel(loop(ROW, ir.Reduce(b, "add", a), ir.Store(1, i, b))),
        kernel(LOAD, ir.Store(1, i, a, flag)),
    ],
    "defines a value again": [kernel(LOAD, LOAD, STORE)],
    "nested": [kernel(loop(loop(ROW), loops=()), LOAD, STORE)],
    "outside a serial loop": [kernel(LOAD, ir.Reduce(b, "add", a), STORE)],
    "earlier loop": [
        kernel(loop(ROW), loop(ir.Reload(b, a), loops=(Symbol("j1", 8),))),
        kernel(loop(ROW, ir.Reload(b, a))),
    ],
    "wrong dtypes": [
        kernel(LOAD, ir.IndexValue(whole, i), ir.Apply(b, "add", (a, whole)), STORE),
        kernel(LOAD, ir.Apply(b, "add", (a,)), STORE),
        kernel(LOAD, ir.Apply(b, "lt", (a, a)), STORE),
        kernel(LOAD, ir.Apply(b, "xor", (a, a)), STORE),
        kernel(LOAD, ir.Apply(b, "frobnicate", (a,)), STORE),
        kernel(LOAD, ir.Apply(b, "where", (a, a, a)), STORE),
        kernel(LOAD, ir.Apply(whole, "bitcast", (a,)), STORE),
        kernel(ir.IndexValue(whole, i), ir.Apply(ir.Value(6, I64), "exp", (whole,))),
        kernel(ir.IndexValue(whole, i), ir.Apply(half, "cast", (whole,))),
        kernel(LOAD, ir.Apply(half, "cast", (a,)), ir.Apply(ir.Value(6, F16), "neg", (half,)), STORE),
        kernel(ir.Load(whole, 0, i)),
        kernel(LOAD, ir.Store(1, i, a, mask=a)),
        kernel(LOAD, ir.Store(1, i, a, combine="or")),
        kernel(LOAD, ir.Check(a)),
        kernel(LOAD, ir.IndirectIndex(k, a)),
        kernel(loop(ROW, ir.Reduce(b, "and", a))),
        kernel(ir.Argument(ir.Value(6, torch.float64), "f0")),
    ],
    "wrong dtype for its pointer": [kernel(LOAD, STORE, source=replace(X, dtype=I64))],
    "unbound": [
        kernel(ROW, STORE),
        kernel(ir.Load(a, 0, k), STORE),
        kernel(ir.Load(a, 0, Symbol("n0")), STORE),
        kernel(loops=(Symbol("i0", Symbol("n0")),)),
        kernel(LOAD, STORE, scalars=(ir.Scalar("n0", int),), names=("s0",)),
        kernel(LOAD, STORE, offset=Symbol("s0")),
        program(ir.Call(abs, (ir.Scalar("v0", int),), {}, None), copy(X, Y)),
        program(copy(X, Y), outputs=(Symbol("s0") + 1,)),
    ],
    "no such pointer": [kernel(ir.Load(a, 2, i), STORE)],
    "do not match": [kernel(LOAD, STORE, names=("s0",))],
    "read-only pointer": [kernel(LOAD, ir.Store(0, i, a))],
    "must not be written": [program(copy(X, X))],
    "differ in rank": [kernel(LOAD, STORE, result=replace(Y, strides=(1, 1))), contract(view(4, 8), view(8))],
    "read before it is written": [
        program(copy(T, Y)),
        program(),
        kernel(LOAD, ir.Store(1, i, a, combine="add")),
        program(copy(buffer("r", ir.Storage.RESULT, 4), Y)),
        contract(view(4, 8, of=T), view(8, 1)),
    ],
    "the host sees": [program(copy(X, T), outputs=(T,))],
    "out of bounds": [
        kernel(ir.Load(a, 0, 8 * i + 8), STORE),
        kernel(ir.Load(a, 0, 2 - i), STORE),
        kernel(LOAD, STORE, offset=8),
        kernel(LOAD, ir.Store(1, i + 1, a)),
        contract(view(4, 9), view(9, 1)),
        program(outputs=(ir.View(X, (4,), (1,), 29),)),
    ],
    "overlap in the arena": [
        program(*CHAIN, offsets={"t": 0, "u": 64}),
        program(copy(X, T), UNDONE, copy(X, U), offsets={"t": 0, "u": 0}),
    ],
    "outside the arena": [program(*CHAIN, arena=192)],
    "not aligned": [program(*CHAIN, offsets={"t": 0, "u": 132}, arena=512)],
    "no place in the arena": [program(*CHAIN, offsets={"t": 0})],
    "sizes differ": [
        contract(view(4, 8), view(7, 1)),
        contract(view(1, 1, 4, 8), view(1, 1, 4, 4), view(1, 1, 4, 4), None, None, kind=Attention(1.0, False)),
    ],
    "lacks an operand": [contract(view(4, 8), None)],
    "not 4-D and contiguous": [contract(*[view(1, 1, 4, 2, strides=(8, 8, 1, 4))] * 3, kind=Attention(1.0, False))],
    "wrong extent": [contract(view(4, 8), view(8, 2))],
    "one loop for each axis": [contract(view(4, 8), view(8, 1), sizes=(4,))],
    "must not fail": [contract(view(4, 8), view(8, 1), extra=(ir.InRange(flag, 0, 0, 1), ir.Check(flag)))],
    "cannot hold": [kernel(ir.ContractionResult(a), STORE), contract(view(4, 8), view(8, 1), extra=(loop(),))],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_passes(name):
    assert validate(SOUND[name]) is None


@pytest.mark.parametrize("message, number", [(message, n) for message in FAULTS for n in range(len(FAULTS[message]))])
def test_a_planted_fault_is_found(message, number):
    with pytest.raises(InvalidProgramError, match=message):
        validate(FAULTS[message][number])


def test_symbolic_addresses_are_checked_at_the_traced_sizes():
    size, own = Symbol("s0"), Symbol("n0")
    x, y, each = replace(X, sizes=(size,), strides=(1,)), replace(Y, sizes=(size,)), Symbol("i0", own)

    def shifted(by):
        body = ir.Load(a, 0, each + by), ir.Store(1, each, a)
        step = launch(*body, source=x, result=y, loops=(each,), scalars=(ir.Scalar("n0", int),), names=("s0",))
        return program(step, inputs=(ir.Scalar("s0", int), x), outputs=(y,))

    validate(shifted(0), {"s0": 5})
    with pytest.raises(InvalidProgramError, match="step 0 .* access to x is out of bounds"):
        validate(shifted(1), {"s0": 5})


def test_it_runs_when_strict_and_only_then(monkeypatch):
    plan = lowering.plan_arena
    monkeypatch.setattr(lowering, "plan_arena", lambda *args: (dict.fromkeys(plan(*args)[0], 0), plan(*args)[1]))
    function, x = lambda x: x @ x @ x @ x, torch.randn(5, 5)
    with pytest.raises(firesteel.errors.CompilerError, match="overlap in the arena"):
        compiled(function, [x], evaluated=True)
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    assert set(only(compiled(function, [x], evaluated=True)).offsets.values()) == {0}
