"""Stores whole segments in the disk cache, so that a new process checks their guards and runs, with no tracing.

A segment's references are found again in one of two ways, and must match their fingerprints in both. Those
with an import path are looked up. The others, code above all, are bound by the first guard that compares with them.

A trace depends on its environment only through its guards. So all that it made of a private string or list, be that a
key, a message, a tensor or a literal in a kernel, is sealed under a secret made of what those guards compared with.
An *opener* is the slice of the guards that reaches these values. Where a guard compares, the opener *learns*.
"""

from __future__ import annotations

import dataclasses
import hashlib
import marshal
import os
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from firesteel import cache
from firesteel.cache.store import settings
from firesteel.guards.helpers import Samples
from firesteel.guards.table import GuardTable
from firesteel.options import Options
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.autograd.node import UseEagerBackward
from firesteel.runtime.cache.references import Path, Reference, digest, fingerprint, follow
from firesteel.runtime.history import History
from firesteel.runtime.prologue import checksum_of, is_readable
from firesteel.runtime.segment import PASSED, Exit, Place, Segment
from firesteel.support.interrupts import synchronous

MOST_SUSPECTS = 4  # that the log names, of the values that one secret covers
# In place of fingerprints. Any tensor may be a frozen weight, since the graph is filed under the weights' checksums.
WEIGHT, SAMPLES = "weight", "samples"


class StoredReference(NamedTuple):
    """A reference, as another process can know it."""

    label: str
    name: str
    path: Path | None
    fingerprint: str
    weak: bool


class StoredCode(NamedTuple):
    """The code of a segment or of an opener, with what running its guards takes."""

    code: bytes
    guards: bytes  # of its GuardMap
    references: list[StoredReference]


class StoredSegment(NamedTuple):
    program: StoredCode
    exit: Exit | None
    table: GuardTable | None
    has_graph: bool
    history: bytes  # the sizes and numbers that its site had seen
    is_recompile: bool
    gain: float
    shares_graph: bool
    unverified: tuple[str, ...] = ()  # backward graphs that the process which stored them never ran


class Sealed(NamedTuple):
    """Takes the place of a StoredSegment that is filed under the secret which this opener finds."""

    opener: StoredCode
    literals: dict[int, bytes]


class Variant(NamedTuple):
    options: dict[str, str]
    content: StoredSegment | Sealed


Reason = Callable[[], str]  # for a miss

_recalled: set[str] = set()  # variants that this process compiles again, to check their backward graphs


class Opener(NamedTuple):
    segment: Segment  # it has guards, and no body
    literals: dict[int, bytes]  # see `Learner`
    secret: bytes


class Learner:
    """Digests private values into a secret, one by one.

    The path to a later value may hold a key that was made of earlier ones. So the opener names its literals, and
    `literals` has the code that defines them, by the count of the values that it is sealed under.
    """

    def __init__(self, literals: Mapping[int, bytes], namespace: dict[str, Any]) -> None:
        self._literals = literals
        self._namespace = namespace
        self._digest = hashlib.blake2b()
        self.learned: list[object] = []
        self.confirmed = 0  # how many are known to be those that the segment was compiled for
        namespace.update(learns=self.learns, learned=self.learned)

    @property
    def secret(self) -> bytes:
        return self._digest.digest()

    def learns(self, value: object) -> bool:
        self.learned.append(value)
        self._digest.update(content_of(value))
        if (sealed := self._literals.get(len(self.learned))) is not None:
            try:
                exec(marshal.loads(cache.unseal(sealed, self.secret)), self._namespace)
            except cache.WrongSecretError:
                return False
            self.confirmed = len(self.learned)
        return True


def content_of(value: Any) -> bytes:
    """Return the text and the numbers in a value, which may be none. None of the user's code runs."""
    cls = type(value)
    if cls in (str, bytes, int, float, complex):
        return marshal.dumps(value, 2)  # later formats tell of interning and of reference counts
    if cls is tuple:
        return b"".join(map(content_of, value))
    if cls is re.Pattern:
        return content_of(value.pattern)
    return content_of(value.item()) if cls.__module__ == "numpy" and getattr(value, "ndim", None) == 0 else b""


def may_store(options: Options) -> bool:
    """Whether segments may be stored. The user's own passes and back ends are Python that no guard covers."""
    checks_again = options.verify in ("always", "passes")
    return not (callable(options.backend) or options.passes or checks_again) and cache.enabled()


class SegmentCache:
    """The stored variants of one site."""

    def __init__(self, name: str, options: Options, chain: Iterable[Place], inputs: tuple[Any, ...]) -> None:
        places = [(fingerprint(place.code), place.index) for place in chain]
        self.key = digest(name, places or _home_of(inputs[0]))
        self.label = f"{name}, after a break" if places else name
        chosen = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        del chosen["background"]  # which makes no other code
        self.options = {name: repr(value) for name, value in (chosen | settings()).items()}

    def find(self, inputs: tuple[Any, ...], history: History) -> Segment | None:
        """Return a segment whose guards pass. `history` learns what the process that stored it had seen."""
        hit = closest = None
        for variant, stored in cache.variants("segment", self.key, label=self.label):
            if callable(opened := self._open(stored, variant, inputs)):
                self._log_miss(opened)
                continue
            entry, key = opened
            if entry.unverified and variant in _recalled:
                continue
            binder = _Binder(entry.program, entry.exit)
            if stale := binder.run(inputs):
                self._log_miss(stale)
                if closest is None and entry.is_recompile and not binder.waiting:  # it saw the same code
                    closest = entry
            elif self._load_graph_and_table(binder, entry, variant, key):
                count("cache_hits")
                log("cache", lambda: f"hit: {self.label}")
                hit, closest = binder.segment, entry
                break
        if closest is not None:
            history.learn(closest.history)
        return hit

    def _log_miss(self, reason: Reason) -> None:
        log("cache", lambda: f"miss: a stored variant of {self.label} does not apply, since {reason()}")

    def _open(self, stored: Variant, variant: str, inputs: tuple[Any, ...]) -> tuple[StoredSegment, str] | Reason:
        """Return the entry and its graph's key, if the options agree and the inputs lead to its secret, if any."""
        options, content = stored
        for name, value in self.options.items():
            if options.get(name) != value:
                return lambda: f"it was compiled with {name}={options.get(name)}, not {value}"
        if isinstance(content, StoredSegment):
            return content, variant
        binder = _Binder(content.opener, None)
        learner = Learner(content.literals, binder.segment.namespace)
        if (stale := binder.run(inputs)) is None:
            key = digest(variant, learner.secret)
            if (entry := cache.get("sealed", key, label=self.label)) is not None:
                return entry, key
        return lambda: _why_still_sealed(binder, learner, stale)

    def _load_graph_and_table(self, binder: _Binder, entry: StoredSegment, variant: str, key: str) -> bool:
        segment, weights = binder.segment, binder.take_weights()
        if not all(map(is_readable, weights)):
            return False
        checksums = tuple(map(checksum_of, weights))
        artifact = cache.get("graph", _graph_key(key, checksums), label=self.label) if entry.has_graph else None
        if entry.has_graph and artifact is None:
            if weights:
                self._log_miss(lambda: "it was frozen with other weights")
            return False
        try:
            if artifact is not None:
                artifact = artifact.with_weights(weights, checksums) if weights else artifact
                overrides = dict.fromkeys(entry.unverified, partial(self._recall, weakref.ref(segment), variant))
                segment.use(CompiledGraph(artifact.load(overrides), artifact))
            segment.gain, segment.shares_graph = entry.gain, entry.shares_graph
            if entry.table:
                segment.use_table(entry.table)
        except synchronous(Exception) as error:  # it links to something that this installation lacks, say
            reason = repr(error)
            count("cache_unreadable")
            log("cache", lambda: f"miss: a stored variant of {self.label} does not load: {reason}")
            return False
        return True

    def _recall(self, held: weakref.ref[Segment], variant: str, *inputs: object) -> NoReturn:
        """Run in place of a backward graph that was never verified. The next call compiles it, to check it."""
        _recalled.add(variant)
        if (segment := held()) is not None and not segment.is_dead:
            log("cache", lambda: f"recalled: {self.label}, since its backward pass has never been verified")
            segment.retire()
        raise UseEagerBackward

    def prepare(
        self,
        segment: Segment,
        references: list[Reference],
        opener: Opener | None,
        history: History,
        is_recompile: bool,
    ) -> CacheEntry | None:
        """Make a new segment ready to be stored once it is verified. Return None if it is not portable."""
        try:
            program = _stored_code(segment, references)
            opening = opener and _stored_code(opener.segment, references)
        except cache.UnportableError as error:
            reason = str(error)
            count("cache_not_stored")
            log("cache", lambda: f"not stored: {self.label}, since {reason}")
            return None
        variant = digest(self.key, self.options, segment.source, program.references, segment.exit)
        has_graph, seen = bool(segment.graph), history.dumps()
        facts = is_recompile, segment.gain, segment.shares_graph
        entry = StoredSegment(program, segment.exit, segment.table, has_graph, seen, *facts)
        sealed = Sealed(opening, opener.literals) if opener and opening else None
        key = digest(variant, opener.secret) if opener else variant
        artifact, checksums = (segment.graph.artifact, segment.graph.checksums) if segment.graph else (None, ())
        prepared = CacheEntry(self, variant, key, _graph_key(key, checksums), entry, sealed, artifact)
        segment.on_withdraw = prepared.discard
        return prepared


@dataclasses.dataclass
class CacheEntry:
    """A segment that this process compiled. `verify/state.py` decides when it is stored."""

    site: SegmentCache
    variant: str
    key: str  # of `entry`, if that is sealed
    graph_key: str
    entry: StoredSegment
    sealed: Sealed | None
    artifact: Artifact | None
    is_discarded: bool = False
    has_stored_graph: bool = False

    def store(self, unverified: tuple[str, ...]) -> None:
        """Write the entry, or write it again. `unverified` names the backward graphs that have yet to be checked."""
        site, label = self.site, self.site.label
        if self.is_discarded or (self.entry.has_graph and self.artifact is None):
            return self.discard()
        if self.artifact and not self.has_stored_graph:
            self.has_stored_graph = cache.put("graph", self.graph_key, self.artifact, label=label)
            if not self.has_stored_graph:
                return
        entry = self.entry._replace(unverified=() if self.variant in _recalled else unverified)  # one recall at most
        if self.sealed is None or cache.put("sealed", self.key, entry, label=label):
            cache.put("segment", site.key, Variant(site.options, self.sealed or entry), self.variant, label=label)

    def discard(self) -> None:
        if not self.is_discarded:
            self.is_discarded = True
            log("cache", lambda: f"not stored: {self.site.label}, since its graph holds weights or failed its check")
            cache.discard("segment", self.site.key, self.variant)


def _graph_key(key: str, checksums: tuple[str, ...]) -> str:
    return digest(key, checksums) if checksums else key


def _home_of(target: Any) -> tuple[Any, ...]:
    """Return enough to keep unrelated functions of one name apart, and too little to hide an edit from the log."""
    function = target.__func__ if type(target) is types.MethodType else target
    if type(function) is not types.FunctionType:
        return (type(target).__module__,)
    code = function.__code__
    return os.path.basename(code.co_filename), code.co_name == "<lambda>" and code.co_firstlineno


def _why_still_sealed(binder: _Binder, learner: Learner, stale: Reason | None) -> str:
    """Word the miss of an opener. One secret covers several values, and does not tell which of them differs."""
    from firesteel.guards.kinds import Learns

    guards = binder.segment.guards
    learning = {line: guard for line, (guard, _) in guards.by_line.items() if isinstance(guard, Learns)}
    if stale is not None and binder.line not in learning:
        return stale()
    subjects = [guards.word(guard.subject) for guard in learning.values()]
    suspects = subjects[learner.confirmed : len(learner.learned)] or subjects
    listed = ", ".join(f"`{each}`" for each in suspects[:MOST_SUSPECTS]) + ", ..." * (len(suspects) > MOST_SUSPECTS)
    return "a private value that it was compiled for has changed: " + "one of " * (len(suspects) > 1) + listed


def _stored_code(segment: Segment, references: list[Reference]) -> StoredCode:
    """Raise UnportableError if another process could not find one of the references that the segment uses."""
    used = set(_names_in(segment.code))
    weights = {each for reference in references if type(reference.obj) is Samples for each in reference.obj.owners}
    described = []
    for label, name, obj, path, weak in references:
        if name in used and type(obj) is Samples:
            described.append(StoredReference(label, name, None, SAMPLES, weak=False))
        elif name in used:
            mark = WEIGHT if id(obj) in weights else fingerprint(obj)
            if mark is None or (path is None and name not in segment.guards.bindable):
                raise cache.UnportableError(f"another process could not find its {type(obj).__name__} `{label}`")
            described.append(StoredReference(label, name, path, mark, weak))
    return StoredCode(marshal.dumps(segment.code), segment.guards.to_bytes(), described)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)


def _unbound() -> object:
    """The placeholder for a reference, weak or not, that is not bound yet. Neither it nor its result matches."""
    return object()


class _Binder:
    """Runs the guards of a stored segment or opener alone, and binds its references on the way."""

    def __init__(self, program: StoredCode, exit: Exit | None) -> None:
        self.waiting = {each.name: each for each in program.references if each.fingerprint != SAMPLES}
        self._samples = [each.name for each in program.references if each.fingerprint == SAMPLES]
        self._weights: list[torch.Tensor] = []
        bindings = dict.fromkeys(self.waiting, _unbound) | dict.fromkeys(self._samples, self._weights)
        self.segment = Segment(marshal.loads(program.code), bindings, exit, program.guards)
        self.line = PASSED
        self.taken: set[int] = set()
        self.refused: StoredReference | None = None

    def run(self, inputs: tuple[Any, ...]) -> Reason | None:
        """Return None if the guards pass, and otherwise the reason."""
        for each in list(self.waiting.values()):
            if each.path and not self.binds(each.name, follow(each.path)):
                return lambda: f"`{'.'.join(each.path or ())}` has changed, or is not imported"
        self.line = line = self.segment.bind(inputs, self.binds)
        return None if line == PASSED else lambda: self._explain(line, inputs)

    def take_weights(self) -> list[torch.Tensor]:
        """Return the frozen weights that the guards have met, and have them guarded from now on as they are now."""
        self.segment.namespace.update({name: Samples.of(self._weights) for name in self._samples})
        return self._weights

    def _explain(self, line: int, inputs: tuple[Any, ...]) -> str:
        guards = self.segment.guards
        if self.refused is None:
            return f"this guard failed: {guards.failure(line, self.segment.namespace, inputs)}"
        place = "".join(f"  # used at {each}" for each in guards.by_line[line].cause[-1:])
        return f"`{self.refused.label}` has changed{place}"

    def binds(self, name: str, obj: object) -> bool:
        """Bind `name` if `obj` has its fingerprint. No two share an object, since the trace may have compared them."""
        if (wanted := self.waiting.get(name)) is None:
            return False
        found = WEIGHT if issubclass(type(obj), torch.Tensor) else fingerprint(obj)
        if found != wanted.fingerprint or (id(obj) in self.taken and type(obj) is not types.CodeType):
            self.refused = wanted
            return False
        del self.waiting[name]
        self.taken.add(id(obj))
        self.segment.namespace[name] = weakref.ref(obj) if wanted.weak else obj
        return True
