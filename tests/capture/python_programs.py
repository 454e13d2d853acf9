"""Random Python programs over small integers and tensors, and all that a caller can see of running one."""

import dataclasses
import sys

import torch

PRELUDE = """\
COUNT, LAST = 0, None

class Box:
    def __init__(self):
        self.number, self.tensor = 1, torch.ones(3)

    @property
    def doubled(self):
        self.number += 1
        return self.number * 2

class Manager:
    def __init__(self, log, swallow):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return 2

    def __exit__(self, kind, error, traceback):
        self.log.append(("exit", kind))
        return self.swallow

def scaled(value, *more, by=2, **named):
    return value * by + len(more) + len(named)

"""

# A field in braces is filled with a random expression or name of that kind.
EXPRESSIONS = {
    "int": [
        "({int} + {int})",
        "({int} * {int} % 7)",
        "(6 // {int})",
        "({int} if {test} else {int})",
        "({int} and {int})",
        "items[{int}]",
        "table.get({int}, {int})",
        "box.doubled",
        "len([k for k in range({int} % 3) if k != {int}])",
        "sum(k * {int} for k in (1, 2))",
        "scaled({int}, *items[:1], by={int}, **{{'k': 1}})",
        "(lambda k={int}: k + {int})()",
        "{tensor}.shape[0]",
        "int({tensor}.sum() > 0)",
    ],
    "tensor": [
        "({tensor} + {tensor})",
        "({tensor} * ({int} % 3))",
        "(-{tensor})",
        "{tensor}.roll(1)",
        "{tensor}.clamp(-2, 2)",
        "torch.where({tensor} > 0, {tensor}, {tensor})",
        "scaled({tensor}, by=-1)",
        "({tensor} if {test} else {tensor})",
        "torch.stack([{tensor} + k for k in (0, 1)]).sum(0)",
    ],
    "test": [
        "{int} > {int}",
        "0 <= {int} < 3",
        "{int} not in items",
        "({test} or {test})",
        "(not {test})",
        "{tensor}.sum() > 0",
    ],
    "any": ["{int}", "{tensor}", "f'{{a:>3}}|{{b!r}}'", "({int}, {tensor})", "torch.is_grad_enabled()"],
}
LEAVES = {
    "int": ["a", "b", "a", "b", "0", "1", "2", "COUNT", "box.number", "len(items)"],
    "tensor": ["x", "y", "x", "y", "box.tensor"],
    "test": ["a", "b > 1", "items", "LAST is None"],
    "any": ["a", "x", "items"],
    "a": ["a", "b"],
    "x": ["x", "y"],
    "error": ["KeyError", "IndexError", "ZeroDivisionError"],
    "errors": ["KeyError", "LookupError", "(IndexError, ZeroDivisionError)", "Exception"],
    "flag": ["True", "False"],
    "iterable": ["range(2)", "range(a % 3)", "items[:2]", "(b, 1)", "map(abs, [a, -1])", "reversed(range(2))"],
}
STATEMENTS = [
    "{a} = {int} % 5",
    "{a} += 1",
    "a, b = b, {int} % 5",
    "{a}, *_ = items",
    "{x} = {tensor}",
    "{x} = {tensor}",
    "{x} += 1",
    "{x}[{int}] = 2",
    "log.append({any})",
    "log.append({any})",
    "items.append({int} % 5)",
    "{a} = items.pop()",
    "table[{int}] = {int}",
    "del table[{int}]",
    "box.number = {int} % 5",
    "box.tensor = {tensor}",
    "COUNT += 1",
    "LAST = {any}",
    "outside({any})",
    "{a} = outside({int}) % 5",
    "assert {test}, {int}",
]
GUARDED = ["raise {error}({int})", "raise {error} from {error}({int})", "return {any}"]
IN_LOOP = ["break", "continue"]
IN_GENERATOR = ["yield {int}", "yield {int}", "{a} = (yield {int}) or 1", "yield from {iterable}"]
# A line that is only "..." becomes a block, which after "for" or "while" is the body of a loop.
COMPOUNDS = [
    "if {test}:\n...",
    "if {test}:\n...\nelse:\n...",
    "for {a} in {iterable}:\n...",
    "for {a}, {x} in zip({iterable}, (x, y)):\n...\nelse:\n...",
    "{new} = 0\nwhile ({new} := {new} + 1) < 3 and {test}:\n...",
    "try:\n...\nexcept {errors} as error:\n    log.append((type(error), error.args))\n...",
    "try:\n...\nexcept {errors}:\n...\n    raise",
    "try:\n...\nexcept {errors}:\n...\nelse:\n...\nfinally:\n    log.append('finally')",
    "try:\n...\nfinally:\n...",
    "with Manager(log, {flag}) as {a}:\n...",
    "with torch.no_grad():\n...",
    "match items:\n  case [{a}, 2, *_]:\n...\n  case [_, _]:\n...",
]
DEFINITIONS = {
    "function": ["log.append({new}({any}))", "log.append((a, x + 1, {new}(x), b))", "LAST = {new}\n{new}(1)"],
    "generator": [
        "for {a} in {new}(1):\n...",
        "log.append(list({new}(1)))",
        "{new} = {new}(1)\nlog.append(next({new}, None))\noutside(a)\nlog.append({new}.send({int}))\n{new}.close()",
        "{new} = {new}(1)\nlog.append(next({new}, None))\nlog.append({new}.throw({error}({int})))\n{new}.close()",
        "def outer():\n    log.append((yield from {new}(1)))\nlog.append([*outer()])",
    ],
}


@dataclasses.dataclass(frozen=True)
class Scope:
    depth: int = 0
    in_loop: bool = False
    in_generator: bool = False


class Writer:
    def __init__(self, random, statements):
        self.random, self.budget, self.names = random, statements, 0

    def expression(self, kind, depth):
        if kind not in EXPRESSIONS or self.random.random() < 0.3 + 0.3 * depth:
            return self.random.choice(LEAVES[kind])
        return self.fill(self.random.choice(EXPRESSIONS[kind]), depth + 1)

    def fill(self, template, depth=0, new=None):
        writer = self

        class Fields(dict):
            def __missing__(self, kind):
                return writer.expression(kind, depth)

        return template.format_map(Fields(new=new))

    def block(self, scope):
        lines = self.statement(scope)
        while self.budget > 0 and (scope.depth == 0 or self.random.random() < 0.5):
            lines += self.statement(scope)
        return ["    " + line for line in lines]

    def function(self, header, scope, shared="pass"):
        return [header, "    global COUNT, LAST", f"    {shared}", *self.block(scope)]

    def expand(self, template, scope, new):
        lines = []
        for line in self.fill(template, new=new).splitlines():
            if line == "...":
                in_loop = scope.in_loop or lines[-1].startswith(("for", "while"))
                lines += self.block(Scope(scope.depth + 1, in_loop, scope.in_generator))
            else:
                lines.append(line)
        return lines

    def statement(self, scope):
        self.budget -= 1
        self.names += 1
        choice, chance, new = self.random.choice, self.random.random(), f"v{self.names}"
        may_nest = self.budget > 0 and scope.depth < 4
        if may_nest and chance < 0.35:
            return self.expand(choice(COMPOUNDS), scope, new)
        if may_nest and chance < 0.5:
            kind = choice(list(DEFINITIONS))
            inner = Scope(scope.depth + 1, in_generator=kind == "generator")
            lines = self.function(f"def {new}(_):", inner, choice(["nonlocal a, b, x, y", "a, b, x, y = " + FRESH]))
            return [*lines, *["    yield a"] * inner.in_generator, *self.expand(choice(DEFINITIONS[kind]), scope, new)]
        if scope.depth and chance > 0.88:
            return [self.fill("if {test}:"), "    " + self.fill(choice(GUARDED + IN_LOOP * 2 * scope.in_loop))]
        return [self.fill(choice(IN_GENERATOR if scope.in_generator and chance > 0.65 else STATEMENTS))]


FRESH = "1, len(items), box.tensor + 1, box.tensor * 2"


def random_program(random, statements=8):
    """The source of `program(x, a, items, table, box, log)`."""
    header = "def program(x, a, items, table, box, log):"
    lines = Writer(random, statements).function(header, Scope(), "b, y = 2, x * 2")
    return "\n".join([*lines, "    return a, b, x, y + x"])


def describe(value, seen):
    """A comparable copy, which also tells which lists and tensors are one object."""
    if isinstance(value, list | torch.Tensor):
        if id(value) in seen:
            return "the same as", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()  # whole numbers, so exact
    if isinstance(value, list | tuple):
        return type(value), [describe(item, seen) for item in value]
    if isinstance(value, BaseException):
        return type(value), describe(value.args, seen), describe((value.__cause__, value.__context__), seen)
    return value.__qualname__ if callable(value) else (type(value), value)


def unchanged(function):
    return function


def observe(source, wrap=unchanged, untraced=unchanged, calls=((1, 1), (-1, 1), (1, 0))):
    """Define the program afresh, call `wrap(program)` a few times, and describe every outcome and effect."""
    effects = []

    def outside(value):
        effects.append((describe(value, {}), describe(log, {}), torch.is_grad_enabled(), repr(sys.exception())))
        return value

    namespace = {"torch": torch, "outside": untraced(outside), "__name__": "generated"}
    exec(compile(PRELUDE + source, "<generated>", "exec"), namespace)
    program = wrap(namespace["program"])
    for sign, a in calls:
        x, items, table, box, log = sign * torch.tensor([1.0, -2.0, 4.0]), [1, 2, 0], {1: 3}, namespace["Box"](), []
        try:
            result = program(x, a, items, table, box, log)
        except Exception as error:
            result = error
        state = x, items, list(table.items()), box.number, box.tensor, log, namespace["COUNT"], namespace["LAST"]
        effects.append((describe((result, state), {}), torch.is_grad_enabled(), sys.exception()))
    return effects
