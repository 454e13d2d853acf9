"""Integer expressions for sizes, strides and addresses.

An `Index` is a plain int wherever it is static. Otherwise it is a polynomial, in one canonical form, over
symbols and the four operations that are not polynomial. Division and remainder are Python's. A symbol carries
its own range, so an expression simplifies as it is built, with no context. `str` gives Python source.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

memoized = functools.lru_cache(maxsize=8192)  # every layer of a model asks the same questions


class Expr:
    """Immutable. `==` compares structure; use `at_most` to ask about values."""

    __slots__ = ("_hash", "_identity", "symbols", "terms")
    terms: Terms
    symbols: frozenset[Symbol]
    _identity: tuple[object, ...]
    _hash: int

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._identity == other._identity)

    def __repr__(self) -> str:
        return str(self)

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _quotient(other, self)

    def __mod__(self, other: Index) -> Index:
        return _remainder(self, other)

    def __rmod__(self, other: Index) -> Index:
        return _remainder(other, self)


Index: TypeAlias = int | Expr


class Sum(Expr):
    """The sum, over `terms`, of a coefficient times a product of atoms. The constant term comes last."""

    __slots__ = ()

    def __init__(self, terms: Terms) -> None:
        self.terms = self._identity = terms
        self._hash = hash(terms)
        self.symbols = frozenset().union(*[atom.symbols for monomial, _ in terms for atom in monomial])

    def __str__(self) -> str:
        def product(monomial: Monomial, c: int) -> str:
            return "*".join([str(c)] * (c != 1 or not monomial) + [atom.text for atom in monomial])

        return " ".join(f"{'+-'[c < 0]} {product(m, abs(c))}" for m, c in self.terms).removeprefix("+ ")


class Atom(Expr):
    __slots__ = ("text",)

    def __init__(self, text: str, *identity: object) -> None:
        self.text = text
        self._identity = (text, *identity)
        self._hash = hash(text)
        self.terms = (((self,), 1),)

    def __str__(self) -> str:
        return self.text


class Symbol(Atom):
    """A run-time integer that is at least `low`, if that is known, and less than `extent`, if it has one.

    Loop variables and indirect indices have an extent. Sizes and the program's scalars have none.
    """

    __slots__ = ("extent", "low", "name")
    __match_args__ = ("name",)

    def __init__(self, name: str, extent: Index | None = None, low: int | None = 0) -> None:
        super().__init__(name, extent, low)
        self.name, self.extent, self.low = name, extent, low
        self.symbols = frozenset((self,))


class Operation(Atom):
    """Build these with `//`, `%`, `minimum` and `maximum`, which simplify."""

    __slots__ = ("left", "right")
    __match_args__ = ("left", "right")
    form: str

    def __init__(self, left: Index, right: Index) -> None:
        operands = [f"({side})" if isinstance(side, Sum) else str(side) for side in (left, right)]
        super().__init__(self.form.format(*operands), left, right)
        self.left, self.right = left, right
        self.symbols = symbols_of(left) | symbols_of(right)


class Quotient(Operation):
    __slots__ = ()
    form = "({} // {})"


class Remainder(Operation):
    __slots__ = ()
    form = "({} % {})"


class Minimum(Operation):
    __slots__ = ()
    form = "min({}, {})"


class Maximum(Operation):
    __slots__ = ()
    form = "max({}, {})"


def terms_of(index: Index) -> Terms:
    if isinstance(index, int):
        return (((), index),) if index else ()
    return index.terms


def nested_terms(index: Index) -> Iterator[tuple[Monomial, int]]:
    """Yield each term, and those of its operations' operands."""
    for term in terms_of(index):
        yield term
        for atom in term[0]:
            if isinstance(atom, Operation):
                yield from (*nested_terms(atom.left), *nested_terms(atom.right))


def symbols_of(index: Index) -> frozenset[Symbol]:
    return frozenset() if isinstance(index, int) else index.symbols


def extent_of(loop: Symbol) -> Index:
    assert loop.extent is not None, f"{loop} is not a loop variable"
    return loop.extent


def product(factors: Iterable[Index]) -> Index:
    return functools.reduce(operator.mul, factors, 1)


def trip_count(loops: Iterable[Symbol]) -> Index:
    """The number of iterations of a loop nest."""
    return product(map(extent_of, loops))


def dot(coordinates: Sequence[Index], strides: Sequence[Index], offset: Index = 0) -> Index:
    """Compute an address, and rejoin the quotient and remainder of any number that a reshape took apart."""
    terms = list(terms_of(offset))
    for coordinate, stride in zip(coordinates, strides, strict=True):
        if isinstance(stride, int):
            terms += [(monomial, c * stride) for monomial, c in terms_of(coordinate)]
        else:
            terms += terms_of(coordinate * stride)
    return _rejoin(_collect(terms))


def minimum(a: Index, b: Index) -> Index:
    return a if at_most(a, b) else b if at_most(b, a) else Minimum(*sorted((a, b), key=str))


def maximum(a: Index, b: Index) -> Index:
    return b if at_most(a, b) else a if at_most(b, a) else Maximum(*sorted((a, b), key=str))


@memoized
def stride_along(index: Index, loop: Symbol) -> Index | None:
    """How much `index` grows with each step of `loop`, or None if it is not linear in it."""
    if loop not in symbols_of(index):
        return 0
    terms = []
    for monomial, c in terms_of(index):
        rest = tuple(atom for atom in monomial if loop not in atom.symbols)
        if len(rest) < len(monomial):
            if len(rest) + 1 < len(monomial) or loop not in monomial:
                return None
            terms.append((rest, c))
    return _collect(terms)


def substitute(index: Index, values: Mapping[Symbol, Index]) -> Index:
    if isinstance(index, int) or index.symbols.isdisjoint(values):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Operation):
        return _REBUILD[type(index)](substitute(index.left, values), substitute(index.right, values))
    products = [product(substitute(atom, values) for atom in monomial) for monomial, _ in index.terms]
    return dot(products, [c for _, c in index.terms])


def specialize(index: Index, values: Mapping[str, int]) -> Index:
    """Give values to some symbols, by name."""
    if isinstance(index, int):
        return index
    return substitute(index, {symbol: values[symbol.name] for symbol in index.symbols if symbol.name in values})


def at_most(a: Index, b: Index) -> bool:
    """True if `a <= b` follows from the ranges of the symbols. False means false or unknown."""
    return a <= b if isinstance(a, int) and isinstance(b, int) else _follows(a, b)


@memoized
def _follows(a: Index, b: Index) -> bool:
    return _never_negative(b - a)


def magnitude(index: Index) -> Index:
    """A bound on the absolute value of `index` and of each part of it, with each scalar standing for its own."""
    match index:
        case int():
            return abs(index)
        case Symbol():
            return index if index.extent is None else magnitude(index.extent)
        case Operation():
            left, right = magnitude(index.left), magnitude(index.right)
            return max(left, right) if isinstance(left, int) and isinstance(right, int) else left + right
    return sum(abs(c) * product(map(magnitude, monomial)) for monomial, c in index.terms)


def static_range(index: Index, scalars: Mapping[str, int] = {}) -> tuple[int, int] | None:
    """The least and the greatest value of `index`, if it is affine in loops of static, positive extents."""
    least = most = 0
    for monomial, c in terms_of(specialize(index, scalars)):
        match monomial:
            case ():
                least, most = least + c, most + c
            case (Symbol(extent=extent),) if extent and isinstance(n := specialize(extent, scalars), int) and n > 0:
                least += min(c * (n - 1), 0)
                most += max(c * (n - 1), 0)
            case _:
                return None
    return least, most


def divide_exactly(a: Index, b: Index) -> Index | None:
    """`a / b` if that is a polynomial."""
    if b == 0:
        return None
    if isinstance(a, int):
        return 0 if a == 0 else a // b if isinstance(b, int) and a % b == 0 else None
    lead, lead_coefficient = terms_of(b)[0]
    result: Index = 0
    while a != 0:
        monomial, c = terms_of(a)[0]
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if c % lead_coefficient:
            return None
        term = _collect([(tuple(rest), c // lead_coefficient)])
        result, a = result + term, a - term * b
    return result


@memoized
def _sum(a: Expr, b: Index) -> Index:
    return _collect((*a.terms, *terms_of(b)))


@memoized
def _product(a: Expr, b: Index) -> Index:
    return _collect((tuple(sorted(m + n, key=str)), c * d) for m, c in a.terms for n, d in terms_of(b))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for monomial, c in terms:
        sums[monomial] = sums.get(monomial, 0) + c
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        return Sum(tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))))
    if not kept:
        return 0
    monomial, c = kept[0]
    return c if not monomial else monomial[0] if c == 1 and len(monomial) == 1 else Sum(tuple(kept))


def _varies(atom: Atom) -> bool:
    return any(symbol.extent is not None for symbol in atom.symbols)


def _by_varying_part(index: Index) -> dict[Monomial, Index]:
    """Write `index` as a polynomial in its loop variables, whose coefficients are made of sizes."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, c in terms_of(index):
        varying = tuple(atom for atom in monomial if _varies(atom))
        groups.setdefault(varying, []).append((tuple(atom for atom in monomial if atom not in varying), c))
    return {varying: _collect(terms) for varying, terms in groups.items()}


def _bounds(atom: Atom, upper: bool) -> list[Index]:
    """Simpler expressions that `atom` never goes above, or never below."""
    match atom:
        case Symbol():
            limit = (None if atom.extent is None else atom.extent - 1) if upper else atom.low
            return [] if limit is None else [limit]
        case Remainder(_, divisor) if at_most(0, divisor):
            return [divisor - 1 if upper else 0]
        case Quotient(dividend, divisor) if at_most(0, divisor):
            if _varies(atom) and (extreme := _extreme(dividend, upper)) is not None:
                whole = divide_exactly(extreme + 1, divisor) if upper else None
                return [extreme // divisor if whole is None else whole - 1]
            if not at_most(0, dividend):
                return []
            return [dividend] if upper else [int(at_most(divisor, dividend))]
        case Minimum(left, right) | Maximum(left, right):
            if upper == isinstance(atom, Minimum):
                return [left, right]
            return [0] if not upper and at_most(0, left) and at_most(0, right) else []
    return []


def _extreme(index: Index, upper: bool) -> Index | None:
    """A bound on `index` that is free of loop variables."""
    result: Index = 0
    for varying, coefficient in _by_varying_part(index).items():
        if varying:
            rising = _never_negative(coefficient)
            if len(varying) > 1 or not (rising or _never_negative(-coefficient)):
                return None
            bounds = (_extreme(bound, upper == rising) for bound in _bounds(varying[0], upper == rising))
            if (bound := next((bound for bound in bounds if bound is not None), None)) is None:
                return None
            coefficient = coefficient * bound
        result = result + coefficient
    return result


def _never_negative(index: Index) -> bool:
    """Prove `index >= 0` by replacing atoms with their worst cases: loop variables and compound atoms before sizes."""
    if isinstance(index, int):
        return index >= 0
    atoms = {atom for monomial, _ in index.terms for atom in monomial}
    atom = max(atoms, key=lambda atom: (_varies(atom), isinstance(atom, Operation), len(atom.text), atom.text))
    slope = _collect((m[: m.index(atom)] + m[m.index(atom) + 1 :], c) for m, c in index.terms if atom in m)
    rest = _collect(term for term in index.terms if atom not in term[0])
    for upper in (False, True):
        if _never_negative(-slope if upper else slope):
            return any(_never_negative(rest + slope * bound) for bound in _bounds(atom, upper))
    return False


def _split(a: Index, b: Index) -> tuple[Index, Index]:
    """Find `whole` and `rest` such that `a == whole * b + rest`."""
    whole: Index = 0
    for varying, coefficient in _by_varying_part(a).items():
        if (times := divide_exactly(coefficient, b)) is None and isinstance(b, int) and not varying:
            times = _collect((m, c // b) for m, c in terms_of(coefficient) if not m or c % b == 0)
        if times is not None:
            whole = whole + product(varying) * times
    return whole, a - whole * b


def _low_digits(a: Index, b: Index) -> tuple[Index, Index, Index, Index] | None:
    """Find `high, low, unit, base` with `a == high * unit + low`, `0 <= low < unit` and `b == base * unit`."""
    for varying, unit in _by_varying_part(a).items():
        if isinstance(unit, int) and isinstance(b, int):
            unit = math.gcd(unit, b)
        if varying and at_most(2, unit) and (base := divide_exactly(b, unit)) is not None:
            high, low = _split(a, unit)
            if at_most(0, low) and at_most(low + 1, unit):
                return high, low, unit, base
    return None


def _skewed_quotient(a: Index, b: Index) -> Index | None:
    """Find an `a // b` with no division, where rows of about `b` elements are read as rows of `b`.

    That is how attention shifts its relative positions: `(499*i + j + 250) // 500` is `i`, for `i, j < 250`.
    """
    if not isinstance(b, int):
        return None
    match terms_of(a):
        case ((Quotient(right=int(unit)) as inner,), 1), ((), int(constant)) if unit > 0:
            a, b = inner.left + constant * unit, b * unit
    if not all(type(atom) is Symbol for monomial, _ in terms_of(a) for atom in monomial):
        return None
    whole = _collect((monomial, (2 * c + b) // (2 * b)) for monomial, c in terms_of(a) if monomial)
    span = static_range(a - whole * b) if whole != 0 else None
    return whole + span[0] // b if span and span[0] // b == span[1] // b else None


@memoized
def _quotient(a: Index, b: Index) -> Index:
    if not at_most(0, b) or b == 0:
        return Quotient(a, b)
    whole, rest = _split(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return whole
    if isinstance(rest, Quotient) and at_most(0, rest.right):
        return whole + rest.left // (rest.right * b)
    if isinstance(rest, Remainder) and (base := divide_exactly(rest.right, b)) is not None and at_most(0, base):
        return whole + rest.left // b % base
    if digits := _low_digits(rest, b):
        return whole + digits[0] // digits[3]
    if (skewed := _skewed_quotient(rest, b)) is not None:
        return whole + skewed
    return Quotient(a, b) if at_most(0, a) and not at_most(0, rest) else whole + Quotient(rest, b)


@memoized
def _remainder(a: Index, b: Index) -> Index:
    if not at_most(0, b) or b == 0:
        return Remainder(a, b)
    _, rest = _split(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return rest
    if isinstance(rest, Remainder) and divide_exactly(rest.right, b) is not None:
        return rest.left % b
    if digits := _low_digits(rest, b):
        high, low, unit, base = digits
        return high % base * unit + low
    if (skewed := _skewed_quotient(rest, b)) is not None:
        return rest - skewed * b
    return Remainder(a if at_most(0, a) and not at_most(0, rest) else rest, b)


def _rejoin(index: Index) -> Index:
    """Write `x % n` as `x - n * (x // n)` where that cancels the quotient."""
    for monomial, c in terms_of(index):
        for position, atom in enumerate(monomial):
            if isinstance(atom, Remainder):
                scale = _collect([(monomial[:position] + monomial[position + 1 :], c)])
                joined = index + scale * (atom.left - atom.right * (atom.left // atom.right) - atom)
                if _operations(joined) < _operations(index) - 1:
                    return _rejoin(joined)
    return index


def _operations(index: Index) -> int:
    atoms = {atom for monomial, _ in terms_of(index) for atom in monomial if isinstance(atom, Operation)}
    return sum(1 + _operations(atom.left) for atom in atoms)


_REBUILD = {Quotient: lambda a, b: a // b, Remainder: lambda a, b: a % b, Minimum: minimum, Maximum: maximum}
