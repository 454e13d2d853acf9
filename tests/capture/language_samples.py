"""Programs that between them use every opcode. Each takes a list to log its effects in."""

import collections
import dataclasses
import sys

SAMPLES = []


def sample(function):
    SAMPLES.append(function)
    return function


def attempt(log, action, *args):
    try:
        log.append(action(*args))
    except Exception as error:
        log.append((type(error), str(error), repr(error.__context__), repr(error.__cause__)))


class Box:
    pass


class Manager:
    def __init__(self, log, swallow=False):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return len(self.log)

    def __exit__(self, kind, error, traceback):
        self.log.append(("exit", kind, repr(error), traceback is None))
        return self.swallow


@dataclasses.dataclass
class Point:
    x: int
    y: int


@sample
def operators(log):
    a, b = 7, 3
    log += [a + b, a - b, a * b, a / b, a // b, a % b, a**b, a << b, a >> b, a & b, a | b, a ^ b, -a, +a, ~a, not a]
    a += b; a -= 1; a *= b; a //= 2; a %= 7; a **= 2; a <<= 2; a >>= 1; a |= 5; a &= 29; a ^= 3; a /= 2  # fmt: skip
    log += [a < b, a <= b, a == b, a != b, a > b, a >= b, 1 < b < a, a is b, a is not None, b in (3,), b not in log]
    return a and b, a or b, 0 and a, [] or b, a if b > 2 else None


@sample
def containers(log):
    one, items = 1, [1, 2, 3, 4]
    table = {"a": one, "b": 2}
    merged = {**table, one: 2, **{"c": 3}}
    items[0], items[1:3] = 9, [7]
    del items[-1], table["a"]
    table["b"] += 5
    return [*items, 0, *table], (*items, one), {one, 2}, {*items, 5}, {1, 2, 3}, merged, items[::-1], items[one:], {}


@sample
def attributes_and_globals(log):
    global created
    box = Box()
    box.size = 3
    box.size += 1
    created = box.size
    log.append(created)
    del box.size, created
    attempt(log, lambda: box.size)
    attempt(log, lambda: created)  # noqa: F821
    del created  # noqa: F821


@sample
def strings(log):
    name, width = "é", 6
    return f"{name}", f"{name!r:>{width}}|{name!a}|{name!s}|{width:03d}|{width = }", "%s-%r" % (width, name)


@sample
def unpacking(log):
    def two(value):
        a, b = value
        return b, a

    def starred(value):
        a, *middle, y, z = value
        return a, middle, y, z

    for value in ((1, 2), [1, 2, 3], "a", 5, iter(range(5)), collections.deque, dataclasses.MISSING):
        attempt(log, two, value)
    for value in ("abcde", (), [1, 2], Box()):
        attempt(log, starred, value)


@sample
def calls(log):
    def function(a, b=2, /, c=3, *rest, d: int, e=5, **others) -> tuple:
        return a, b, c, rest, d, e, others

    log.append((function.__annotations__, function.__defaults__, function.__kwdefaults__, function.__qualname__))
    log.append(function(1, d=4))
    log.append(function(*range(5), 6, d=1, **{"f": 1}, **collections.OrderedDict(g=2)))
    log.append(max(*[1, 2]))
    attempt(log, lambda: function(1, d=1, **{"d": 2}))
    attempt(log, lambda: function(**5))
    attempt(log, lambda: function(1, *5))
    attempt(log, lambda: {**[]})
    return "a,b".split(",", maxsplit=1)


@sample
def loops(log):
    for i in range(4):
        if i == 1:
            continue
        while i:
            i -= 1
            if i is None or i == 2:
                break
        else:
            log.append(i)
    else:
        log.append("done")
    for i in "ab":
        for j in "cd":
            if j == "d":
                return i, j


@sample
def comprehensions(log):
    x = 10
    log.append([x * y for x in range(2) for y in range(2) if x or y])
    log.append({k: [lambda: k + x][0]() for k in range(2)})
    log.append({k % 2 for k in range(3)})
    attempt(log, lambda: [1 // x for x in (1, 0)])
    return x, sum(last := k for k in range(3)), last, all(k for k in (1, 0)), tuple(k for k in "a")


@sample
def closures(log):
    def counter(count):
        def bump():
            nonlocal count
            count += 1
            return count

        return bump

    def forget():
        nonlocal bump
        del bump

    bump = counter(5)
    log.append((bump(), bump()))
    forget()
    attempt(log, lambda: bump)
    unbound = 1
    del unbound
    return unbound  # noqa: F821


@sample
def exceptions(log):
    for divisor in (1, 0, None):
        try:
            try:
                log.append(1 / divisor)
            except (KeyError, ZeroDivisionError) as error:
                log.append(repr(sys.exception()))
                raise ValueError("outer") from error
            else:
                continue
            finally:
                log.append(("finally", repr(sys.exception())))
        except ValueError as error:
            log.append((repr(error.__cause__), repr(error.__context__)))
        except TypeError:
            try:
                raise
            except Exception as error:
                log.append(str(error))
        log.append(sys.exception())
    try:
        assert not log, "message"
    except AssertionError:
        raise KeyError("last")


@sample
def odd_raises(log):
    def throw(error, cause=None):
        raise error from cause

    def again():
        raise

    def catch(kind):
        try:
            raise KeyError
        except kind:
            attempt(log, again)

    def stop():
        try:
            raise KeyError
        except KeyError:
            next(iter(()))

    attempt(log, throw, 5)
    attempt(log, throw, KeyError, 5)
    attempt(log, throw, KeyError, IndexError)
    attempt(log, again)
    attempt(log, catch, (KeyError, 5))
    attempt(log, catch, LookupError)
    attempt(log, stop)


@sample
def context_of_a_callees_error(log):
    def inner():
        try:
            raise KeyError("inner")
        except KeyError:
            raise IndexError("second")

    try:
        raise ValueError("outer")
    except ValueError:
        attempt(log, inner)
        log.append(repr(sys.exception()))
        inner()


@sample
def with_blocks(log):
    def enter(manager):
        with manager:
            pass

    with Manager(log) as first, Manager(log, swallow=True):
        log.append(first)
        raise KeyError("swallowed")
    for _ in range(2):
        with Manager(log):
            break
    attempt(log, enter, 5)
    attempt(log, enter, Box())
    attempt(log, enter, type("Half", (), {"__enter__": print, "__module__": "made"})())
    with Manager(log):
        raise IndexError("escapes")


@sample
def patterns(log):
    def classify(subject):
        match subject:
            case [1, *rest]:
                return rest
            case {"key": value, **others}:
                return value, others
            case Point(0, y=y) | Point(y, 0):
                return y
            case int(number) if number > 3:
                return -number
            case Box(first):
                return first
            case None | "text":
                return "literal"

    for subject in ((1, 2), {"key": 1, "b": 2}, {"b": 1}, Point(0, 4), Point(5, 0), 7, 2, "text", Box()):
        attempt(log, classify, subject)


@sample
def imports(log):
    import os.path as path
    from math import floor

    def missing():
        from json import nothing  # noqa: F401

    attempt(log, missing)
    return path.__name__, floor(2.5)


@sample
def classes(log):
    class Base:
        def describe(self, suffix):
            return "base" + suffix

    class Derived(Base):
        def describe(self, suffix):
            return super().describe(suffix) + super(Derived, self).describe("!"), super().describe.__name__

    return Derived.describe(Derived(), "?")


@sample
def generators(log):
    def echo(start):
        peek = lambda: start
        try:
            while start < 9:
                try:
                    start += (yield peek()) or 1
                except KeyError:
                    yield repr(sys.exception())
                    log.append(repr(sys.exception()))
        finally:
            log.append("closed")
        return "result"

    def leaky():
        yield 1
        next(iter(()))

    generator = echo(1)
    log += [next(generator), generator.send(3), generator.throw(KeyError("k")), next(generator), sys.exception()]
    attempt(log, generator.send, 10)
    generator = echo(0)
    next(generator)
    generator.close()
    attempt(log, list, leaky())


@sample
def delegation(log):
    def inner():
        try:
            log.append((yield 1))
            yield 2
        except KeyError:
            yield "caught"
        except IndexError:
            return "returned"
        finally:
            log.append("inner closed")

    def outer():
        with Manager(log):
            for _ in range(2):
                log.append(("pending", (yield from inner())))
            yield from [3, 4]

    generator = outer()
    log += [next(generator), generator.send("sent"), generator.throw(KeyError()), next(generator)]
    log.append(generator.throw(IndexError()))
    attempt(log, generator.throw, ValueError("through a list"))
    for end in (lambda: generator.close(), lambda: generator.throw(ValueError("uncaught"))):
        generator = outer()
        next(generator)
        attempt(log, end)
