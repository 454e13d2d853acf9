"""Builtins and the standard library are captured without a break, on arguments and on objects made inside."""

import textwrap

import pytest
from capture_harness import Graphs, counting

PRELUDE = """
import abc, bisect, collections, contextlib, contextvars, copy, dataclasses, enum, functools, heapq, inspect
import itertools, math, numbers, operator, os, re, string, sys, threading, types, typing, weakref
import numpy as np, torch

Pair = collections.namedtuple("Pair", "left right")
VARIABLE, LOCAL, LOCK = contextvars.ContextVar("variable", default=5), threading.local(), threading.Lock()
T = typing.TypeVar("T")

class Span(typing.NamedTuple):
    start: int
    stop: int = 9
    def width(self): return self.stop - self.start

@dataclasses.dataclass(order=True)
class Record:
    size: int
    tags: list = dataclasses.field(default_factory=list)
    def __post_init__(self): self.double = self.size * 2

@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int

class Colour(enum.Enum):
    RED = 1
    BLUE = 2
    @property
    def other(self): return Colour.BLUE if self is Colour.RED else Colour.RED

class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2

class Mode(str, enum.Enum):
    FAST = "fast"

class Access(enum.Flag):
    READ = 1
    WRITE = 2

class Shape(abc.ABC):
    sides = 0
    @abc.abstractmethod
    def area(self): ...
    @classmethod
    def kind(cls): return cls.__name__
    @staticmethod
    def unit(): return 1

class Square(Shape):
    def __init__(self, side): self.side = side
    def area(self): return self.side ** 2
    @functools.cached_property
    def diagonal(self): return self.side * math.sqrt(2)
    def scaled(self, by, plus=0): return self.side * by + plus
    doubled = functools.partialmethod(scaled, 2)

class Holder(typing.Generic[T]):
    def __init__(self, item): self.item = item

@typing.runtime_checkable
class HasArea(typing.Protocol):
    def area(self): ...

class Attributes(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__

class Stack(list):
    def top(self): return self[-1]

@functools.total_ordering
class Rank:
    def __init__(self, n): self.n = n
    def __eq__(self, other): return self.n == other.n
    def __lt__(self, other): return self.n < other.n
    def __hash__(self): return hash(self.n)

@functools.singledispatch
def kind_of(value): return "other"
kind_of.register(int, lambda value: "int")

@functools.lru_cache
def cached(n): return n * 3

@contextlib.contextmanager
def noting(log):
    log.append("in")
    try: yield len(log)
    finally: log.append("out")

def takes(first, second=2, *rest, flag=False, **more): return first, second, rest, flag, more
def then(*values): return values[-1]
def using(manager, action):
    with manager as value: return action(value)
def caught(action):
    try: return action()
    except Exception as error: return type(error).__name__, str(error)
"""
VARIANTS = [
    dict(n=3, f=2.5, s="a b,c", xs=[3, 1, 2], t=(1, 2, 3), d={"a": 1, "b": 2}, members={1, 2}),
    dict(n=2, f=-0.5, s="Z", xs=[7, 7], t=(4, 0), d={"b": 5, "a": 6, "c": 0}, members={2, 9}),
]
EXPRESSIONS = """
    abs(f), round(f), round(f, 1), int(f), float(n), divmod(n, 2), pow(n, 2, 5), bool(n), complex(n, f), -n // 2
    math.sqrt(n), math.ceil(f), math.log(n, 2), math.prod(xs), math.gcd(n, 6), math.isclose(f, 2.5), math.inf > f
    n.bit_length(), f.is_integer(), f.real, hex(n), chr(96 + n), ord(s[0]), isinstance(n, numbers.Integral)
    f"{n:03d} {f:.2f} {s!r:>9} {xs} {t} {d} {None} {n=}", "%s %d" % (s, n), "{} {k}".format(n, k=s)
    s.split(","), s.upper(), s[::-1], s * n, s.startswith(("a", "b")), "b" in s, s.partition(" "), list(s), s.encode()
    "-".join(str(x) for x in xs), " ".join(map(str, t)), s.replace("a", "bb").strip(), str(xs), repr(d), len(s)
    re.sub(r"\\W", "_", s), re.match(r"(\\w) (\\w)", s) is None, re.compile("b").search("abc").span(), string.digits[n]
    sum(xs), sum(x * f for x in xs), sum([xs, xs], []), min(xs), max(t, key=lambda x: -x), max([], default=n)
    any(x > 2 for x in xs), all(xs), sorted(xs, reverse=True), sorted(d, key=d.get), sorted(d.items())
    list(zip(xs, t)), list(enumerate(xs, 1)), list(reversed(t)), list(reversed(xs)), list(filter(None, t))
    list(map(operator.add, xs, t)), dict(zip(d, xs)), list(range(n, 0, -1)), len(range(n)), range(9)[n], n in range(3)
    next(iter(xs)), next(iter(()), n), next(iter(d.values())), list(reversed(d)), type(zip()).__name__
    xs[-1], xs[1:], xs[::-1], xs[n % 2], t + t, xs * 2, xs.index(xs[1]), t.count(2), xs < [4], t == (1, 2, 3), 2 in xs
    then(xs.append(n), xs.insert(0, f), xs.extend(t), xs.pop(), xs.reverse(), xs.sort(), xs.remove(n), xs)
    then(xs.__setitem__(slice(1), t), xs.__delitem__(0), xs.copy()), then(xs.clear(), xs)
    [*xs, *t], (*d, n), {*xs, n}, {**d, "z": n}, {k: v * 2 for k, v in d.items() if v}, [(a, b) for a in xs for b in t]
    d.get("c"), d.get("c", n), "a" in d, list(d.items()), d | {"a": 0}, d == {"a": 1, "b": 2}, dict(d, z=1), len(d)
    d.pop("a"), d.setdefault("q", n), d.popitem(), then(d.update(x=1), d), dict.fromkeys(t, 0), d.keys() & {"b"}
    members | {n}, members & set(t), members - {1}, members <= {1, 2, 3}, n in members, frozenset(xs), sorted(members)
    then(members.add(n), members.discard(2), members.update(t), members), {(1, 2): n}[1, 2], len(set(xs))
    collections.OrderedDict(d, z=n), then(o := collections.OrderedDict(d), o.move_to_end("a"), o.popitem(False), o)
    then(g := collections.defaultdict(list), [g[x % 2].append(x) for x in xs], dict(g))
    collections.Counter(xs), collections.Counter(s).most_common(1), collections.ChainMap(d, {"z": n})["z"]
    then(q := collections.deque(xs, 3), q.append(n), q.appendleft(0), q.rotate(), q.popleft(), list(q))
    collections.UserDict(d)["a"], collections.UserList(xs)[0], isinstance(d, collections.abc.Mapping)
    Pair(n, f), Pair(*t[:2])._replace(left=s), Pair(n, right=f)._asdict(), Pair._make(t[:2]).right, Span(n).width()
    Record(n), Record(n) < Record(3), repr(Record(n, xs)), Record(n).double, Frozen(n) == Frozen(3), {Frozen(n): 1}
    dataclasses.replace(Record(n), size=1), dataclasses.asdict(Record(n, xs)), dataclasses.astuple(Frozen(n))
    [field.name for field in dataclasses.fields(Record)], dataclasses.is_dataclass(Record(n))
    Colour(n - 1).name, Colour["RED"].other.value, [c.name for c in Colour], Colour.RED in {Colour(n - 1): 1}
    Level.LOW + n, Level(n - 1) > Level.LOW, xs[Level.LOW], Mode.FAST == "fast", f"{Colour.RED}", Mode("fast").upper()
    Access.READ in (Access.READ | Access.WRITE), str(Colour.RED), repr(Level.LOW), len(Colour), bool(Colour.RED)
    Square(n).area(), Square(n).diagonal, Square.kind(), Square(n).unit(), Square(n).doubled(plus=1), vars(Square(n))
    isinstance(Square(n), (int, Shape)), issubclass(Square, Shape), isinstance(n, int | None), callable(Square)
    isinstance(Square(n), HasArea), Holder[int](n).item, typing.cast(list[int], xs)
    typing.cast(typing.Optional[int], n), typing.cast(int | None, n), list[int](t)
    Attributes(d).a, then(a := Attributes(), setattr(a, "k", n), dict(a)), Stack(xs).top(), type(Stack(xs)).__name__
    Rank(n) >= Rank(3), max(Rank(n), Rank(1)).n, [r.n for r in sorted(map(Rank, xs))], Rank(n) in {Rank(3)}
    getattr(Square(n), "missing", f), hasattr(xs, "append"), "side" in dir(Square(n)), id(xs) == id(xs), id(xs) == id(d)
    types.SimpleNamespace(a=n).a, types.MappingProxyType(d)["a"], types.MethodType(takes, n)(), object() is object()
    takes(*xs, **d), takes(n, flag=s), functools.partial(takes, n, flag=1)(f), functools.reduce(operator.mul, xs)
    kind_of(n), kind_of(s), cached(n), functools.wraps(takes)(lambda: 0).__name__
    sorted(xs, key=functools.cmp_to_key(lambda a, b: b - a))
    operator.itemgetter(0, -1)(xs), operator.attrgetter("real")(n), operator.methodcaller("count", 2)(xs)
    list(itertools.chain(xs, t)), list(itertools.chain.from_iterable([xs, t])), list(itertools.accumulate(xs))
    list(itertools.islice(itertools.count(n), 1, 6, 2)), list(itertools.product(xs, t)), list(itertools.pairwise(xs))
    list(itertools.combinations(xs, 2)), list(itertools.permutations(t)), list(itertools.zip_longest(xs, s))
    [(k, list(g)) for k, g in itertools.groupby(xs)], list(zip(itertools.cycle(t), s)), list(itertools.repeat(f, n))
    list(itertools.takewhile(bool, t)), list(itertools.dropwhile(bool, t)), list(itertools.compress(s, t))
    [list(each) for each in itertools.tee(xs)], list(itertools.starmap(pow, zip(xs, t)))
    bisect.bisect(sorted(xs), n), bisect.bisect_left(t, n), heapq.nsmallest(2, xs), heapq.nlargest(2, xs)
    then(heapq.heapify(xs), heapq.heappush(xs, n), heapq.heappop(xs), xs), then(bisect.insort(h := [1, 5], n), h)
    copy.copy(xs), copy.deepcopy([d, xs, t]), copy.copy(Square(n)).side, copy.deepcopy(Record(n, xs))
    using(noting(xs), str), using(contextlib.nullcontext(n), abs), using(contextlib.suppress(KeyError), d.__getitem__)
    using(contextlib.ExitStack(), lambda stack: (stack.enter_context(noting(xs)), stack.callback(xs.pop))[0]), xs
    VARIABLE.get(), then(token := VARIABLE.set(n), seen := VARIABLE.get(), VARIABLE.reset(token), seen)
    then(setattr(LOCAL, "n", n), LOCAL.n), weakref.ref(Square)() is Square, sys.version_info >= (3, 11)
    os.environ.get("FIRESTEEL_NO_SUCH_NAME", s), os.getenv("FIRESTEEL_STRICT"), os.path.join("a", s), sys.maxsize
    list(inspect.signature(takes).parameters), inspect.isfunction(takes), inspect.isclass(Square), takes.__name__
    "flag" in inspect.signature(Square(n).scaled).parameters, inspect.getfullargspec(takes).args
    np.float32(f) * 2, np.sqrt(n), np.prod(t), int(np.ceil(f)), np.pi * n, np.int64(n) + 1, float(np.log(n))
    torch.Size(t).numel(), torch.Size(t)[1:], torch.Size(t) + (1,), slice(n).indices(9), slice(1, n).stop
    caught(lambda: xs[9]), caught(lambda: d["q"]), caught(lambda: n / 0), caught(lambda: int(s)), caught(lambda: xs.q)
    caught(lambda: next(iter(()))), caught(lambda: {xs: 1}), caught(lambda: Colour(9)), caught(lambda: min([]))
    caught(lambda: n + s), caught(lambda: takes()), caught(lambda: list(zip(xs, "a", strict=True))), caught(Shape)
    hash(n) == hash(n), hash(t) == hash(t), bytes(xs), int.from_bytes(b"ab", "big"), format(f, "e")
"""


def define(expression, variant=None):
    """With a variant, the variables are made inside the function, and it returns them too."""
    names = ", ".join(VARIANTS[0])
    made = f"{names} = {tuple(variant.values())!r}" if variant else "pass"
    source = f"def program({'' if variant else names}):\n    {made}\n    return ({expression},), {names}"
    exec(source, NAMESPACE)
    return NAMESPACE["program"]


NAMESPACE = {"__name__": __name__}
exec(PRELUDE, NAMESPACE)
by_expression = pytest.mark.parametrize("expression", textwrap.dedent(EXPRESSIONS).strip().splitlines())


def assert_equal(got, want):
    assert got == want
    assert [type(item) for item in got[0]] == [type(item) for item in want[0]]


@by_expression
def test_on_arguments(expression):
    plain = define(expression)
    fast = Graphs().compile(plain, fullgraph=True)
    with counting() as events:
        for variant in [*VARIANTS, *VARIANTS]:
            assert_equal(fast(**eval(repr(variant))), plain(**eval(repr(variant))))
    assert events["segments"]


@by_expression
def test_on_objects_made_inside(expression):
    plain = define(expression, VARIANTS[0])
    with counting() as events:
        assert_equal(Graphs().compile(plain, fullgraph=True)(), plain())
    assert events["segments"]
