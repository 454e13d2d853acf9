"""Finds the segment that applies to a call or to an exit, and has one compiled when none does."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from firesteel import errors
from firesteel.options import Options
from firesteel.process.shield import is_only_thread
from firesteel.report import events
from firesteel.report.counters import count
from firesteel.report.journal import Break, journals
from firesteel.report.logs import log
from firesteel.runtime import payoff, recompiles, worker
from firesteel.runtime.compile_lock import with_compile_lock
from firesteel.runtime.cpu.pools import round_ends, trim
from firesteel.runtime.history import History
from firesteel.runtime.recovery import shielded
from firesteel.runtime.segment import PASSED, SOME_GUARD, Action, FirstCall, PastCall, Place, Record, Segment
from firesteel.runtime.trampoline import Trampoline
from firesteel.runtime.transactions.rollback import Escaping
from firesteel.torch_api.autograd import has_saved_tensor_hooks
from firesteel.torch_api.overrides import users_mode_count, with_modes_aside
from firesteel.torch_api.thread_modes import ThreadModes

if TYPE_CHECKING:
    from firesteel.compiler import Compiler

# Past either of these, a segment is no longer given frames whose places repeat.
MANY_SITES = 48
LONG_CHAIN = 96
MOST_BORROWED = 32  # segments of other dispatchers that are tried before compiling
MOST_ATTEMPTS = 3  # another thread may change what a new segment assumes before it runs
LONGEST_REST = 255
COMPILER_BUGS = (NameError, AttributeError, KeyError, TypeError)  # operators fail on data in other ways

_NOT_YET = Segment.fallback()  # stands for a segment that the background has yet to compile
_dispatchers: set[weakref.ref[Dispatcher]] = set()  # a WeakSet runs Python as one dies, and so could drop an interrupt


@dataclass
class Site:
    """Where segments start: at the call itself, or with a chain of frames at given places."""

    chain: tuple[Place, ...]
    segments: tuple[Segment, ...] = ()  # last used first; replaced whole, by `change`
    compiled: int = 0
    history: History = field(default_factory=History)
    cause: Hashable = None  # of the variant that is being compiled
    is_full: bool = False  # it has reached the limit, and the user has been told
    rest: int = 0  # how many misses are not sent to the background, after the next that it cannot help
    resting: int = 0  # how many such are left
    stale: int = 0  # how often the background has found another state than its call did

    def back_off(self) -> None:
        self.resting = self.rest
        self.rest = min(2 * self.rest + 1, LONGEST_REST)

    def change(self, rearranged: Callable[[tuple[Segment, ...]], tuple[Segment, ...]]) -> None:
        """Replace the segments by compare-and-swap. A lock would be held while finalizers call compiled code."""
        while True:
            after = rearranged(before := self.segments)
            if self.segments is before:  # CPython switches no thread between these two lines
                self.segments = after
                return


class Dispatcher:
    """The compiled code of one function or module. It holds no reference to that."""

    def __init__(self, name: str, family: int, options: Options, compiler: Callable[[], Compiler]) -> None:
        self.name = name
        self.options = options
        self.family = family  # the same for closures of one code, and for instances of one class
        self._new_compiler = compiler
        # The other options change what a call computes, or promise that it is compiled.
        is_plain = not (options.fullgraph or options.dtype or options.freeze or options.passes or options.backend)
        self._may_rest = is_plain and options.verify != "always"
        self._has_run_eagerly = False  # under a DEFERRING stance
        self.reset()
        _dispatchers.add(weakref.ref(self, _dispatchers.discard))

    def reset(self) -> None:
        self.compiler = self._new_compiler()
        self.entry = Site(())
        self.sites: dict[tuple[Place, ...], Site] = {(): self.entry}
        self._warned = False

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if next(round_ends):
            trim()
        segment: Segment | None = None
        outcome: Any = SOME_GUARD
        if segments := self.entry.segments:
            outcome = (segment := segments[0]).run(target, args, kwargs)
            if type(outcome) is tuple and len(outcome) == 1 and segment.gain >= 0:
                return outcome[0]
            if outcome is payoff.AT_REST:
                return target(*args, **kwargs)
        if type(outcome) is int:
            segment, outcome = self._search(self.entry, (target, args, kwargs), segment)
        if segment is None or not self._made_progress(segment, outcome):
            return target(*args, **kwargs)
        if isinstance(outcome, FirstCall):
            return outcome.run(partial(target, *args, **kwargs))
        if len(outcome) == 1:
            self._account(segment, segment.gain)
            return outcome[0]
        trampoline = Trampoline(self, segment, outcome)
        del outcome  # the user's locals must die when the program lets go of them
        result = trampoline.run()
        self._account(segment, trampoline.gain)
        return result

    def _account(self, first: Segment, gain: float) -> None:
        is_settled = not self.options.background or worker.is_idle()  # or the segments that gain may yet come
        if self._may_rest and is_settled and not journals and payoff.account(first, gain):
            log("perf_hints", partial(self._why_it_rests, first))

    def _why_it_rests(self, segment: Segment) -> str:
        if segment.exit is None:
            return f"{self.name} gains nothing, since its NumPy calls leave too little to fuse. It runs eagerly."
        exits = [each.exit for site in list(self.sites.values()) for each in site.segments]
        first = next((f" The first break:\n{each.why}" for each in exits if each and each.why), "")
        cause = "its graphs are too small to pay for the breaks between them"
        return f"{self.name} gains nothing, since {cause}. It runs eagerly.{first}"

    def resume(self, places: list[Place], frames: list[Record]) -> tuple[Segment | None, Any, int]:
        """Run the next segment. Return it (None to leave the frames to CPython), its outcome and its frame count."""
        site = self.sites.get(tuple(places)) or self._site_for(places)
        given = frames[-len(site.chain) :]
        segment: Segment | None = None
        outcome: Any = SOME_GUARD
        if segments := site.segments:
            outcome = (segment := segments[0]).run(given)
        if type(outcome) is int:
            segment, outcome = self._search(site, (given,), segment)
        return segment if segment and self._made_progress(segment, outcome) else None, outcome, len(given)

    def report_late_break(self, found: Break) -> None:
        if self.options.fullgraph:
            raise errors.GraphBreakError(str(found))
        self.compiler.report_break(found)
        events.break_taken(found)

    def _made_progress(self, segment: Segment, outcome: Any) -> bool:
        """Tell whether a segment did its work. If not, it changed nothing, and CPython must run its frames."""
        if type(outcome) is tuple:
            if segment.exit is None or segment.exit.action is not Action.EAGER:
                return True
            if journals and segment.exit.why:
                events.break_taken(segment.exit.why)
            return False
        if isinstance(outcome, FirstCall):
            return True
        if outcome is payoff.AT_REST:
            return False
        if isinstance(outcome, Escaping):
            raise outcome.error from None
        if isinstance(outcome, (errors.FiresteelError, errors.FiresteelWarning)):
            raise outcome
        # The graph failed and changed nothing. Plain Python will raise at the user's line, after the right effects.
        count("reruns")
        log("perf_hints", lambda: f"{self.name}: a graph raised {outcome!r}, so its segment is run again eagerly")
        if isinstance(outcome, COMPILER_BUGS):
            fault = errors.CompilerError(f"The code compiled for {self.name} failed: {outcome!r}")
            segment.withdraw()
            errors.report_fault(fault.caused_by(outcome))
        # Its frames hold the graph's tensors, whose memory the eager run may need.
        outcome.__traceback__ = outcome.__context__ = outcome.__cause__ = None
        return False

    def _site_for(self, places: list[Place]) -> Site:
        """Find the site for the innermost frames. The outer frames of a recursion would make a site for each depth."""
        crowded = len(self.sites) > MANY_SITES or len(places) > LONG_CHAIN
        start = len(places) - 1
        seen = {places[-1]}
        while start and places[start - 1].code is not places[start].code:
            if crowded and places[start - 1] in seen:
                break
            start -= 1
            seen.add(places[start])
        chain = tuple(places[start:])
        return self.sites.get(chain) or self.sites.setdefault(chain, Site(chain))

    def _search(self, site: Site, inputs: tuple[Any, ...], first: Segment | None) -> tuple[Any, Any]:
        """Find or compile a segment that applies, after `first` has missed. Return it and its outcome."""
        if users_mode_count():  # no segment applies while a mode could see its work
            return with_modes_aside(partial(self._search, site, inputs, None))
        misses = {first}
        made = 0
        while True:
            for segment in self._candidates(site):
                if segment not in misses:
                    if type(outcome := segment.run(*inputs)) is not int:
                        return _put_first(site, segment), outcome
                    misses.add(segment)
            if made == MOST_ATTEMPTS:
                break
            if site.is_full and not any(segment.is_dead for segment in site.segments):
                return None, None
            if self.options.background and ThreadModes.can_move():
                return self._defer(site, inputs, misses)
            if (added := with_compile_lock(site, partial(self._extend, site, inputs, misses))) is None:
                return None, None
            made += added
        if is_only_thread():
            failed = site.segments[0].guards.get(site.segments[0].probe(inputs))
            errors.report_fault(errors.CompilerError(f"A guard of {self.name} fails as soon as it is made: {failed}"))
        return None, None

    def _compile(self, site: Site, inputs: tuple[Any, ...], past: PastCall | None = None) -> Segment:
        cause = site.cause
        segment = self.compiler.segment_for(site, inputs, past)
        segment.cause = cause
        site.compiled += 1
        return segment

    def _extend(self, site: Site, inputs: tuple[Any, ...], misses: set[Segment | None]) -> int | None:
        """Compile a segment, unless another thread just has. Return how many were made, or None if none may be."""

        if not misses.issuperset(site.segments):
            return 0
        if not (self._stance_allows_compiling(site, inputs) and self._may_compile(site, inputs)):
            return None
        shielded(lambda: _put_first(site, self._compile(site, inputs)))
        return 1

    def _defer(self, site: Site, inputs: tuple[Any, ...], misses: set[Segment | None]) -> tuple[Any, Any]:
        """Leave a call to CPython, and its variant to the background."""
        if site.resting > 0:
            site.resting -= 1
        elif self._stance_allows_compiling(site, inputs):
            if call := self.compiler.defer(site, inputs, partial(self._extend_aside, site, misses)):
                return _NOT_YET, call
        return None, None

    def _extend_aside(self, site: Site, misses: set[Segment | None], past: PastCall) -> None:
        applies = lambda segment: segment and segment.probe(past.inputs) == PASSED and not segment.is_dead
        served, segment = next(filter(applies, self._candidates(site)), None), None
        try:
            if served is None and self._may_compile(site, past.inputs):
                segment = made = self._compile(site, past.inputs, past)
                # It goes last, so that a call and its repeat in a checkpoint meet the same segment.
                site.change(lambda segments: tuple(sorted((*segments, made), key=lambda each: each.is_fallback)))
        except errors.FiresteelError as error:
            site.back_off()
            errors.report_fault(error)
        if not past.release:
            # Guards that answer otherwise than they did, for the call or in the trace, read what has changed since.
            site.stale += any(map(applies, misses)) or bool(segment and not applies(segment))
        elif served is not None and served in misses:
            site.back_off()
            log("perf_hints", lambda: f"A call of {self.name} stays eager: it depends on its thread's own state.")
        else:
            site.stale = 0

    def _candidates(self, site: Site) -> Iterator[Segment]:
        """Yield the site's segments, and then its siblings'. Guards alone decide whether a segment applies."""
        yield from site.segments
        if site.is_full:
            return
        siblings = [each for each in _all() if each.family == self.family and each.options == self.options]
        theirs = [other.sites[site.chain] for other in siblings if other is not self and site.chain in other.sites]
        borrowed = {segment: None for other in theirs for segment in other.segments if not segment.is_fallback}
        yield from list(borrowed)[:MOST_BORROWED]

    def _may_compile(self, site: Site, inputs: tuple[Any, ...]) -> bool:
        dead = {segment for segment in site.segments if segment.is_dead}
        site.change(lambda segments: tuple(segment for segment in segments if segment not in dead))
        site.compiled = max(site.compiled - len(dead), 0)
        if site.is_full and not dead:
            return False
        site.is_full = False
        misses = [recompiles.Miss(segment, segment.probe(inputs)) for segment in site.segments]
        site.cause = recompiles.nearest(misses).cause if misses else None
        if (needed := recompiles.least_limit(site.segments, site.compiled, site.cause)) > self.options.recompile_limit:
            self._report_limit(site, recompiles.explain_limit(self.name, self.options, misses, inputs))
            return False
        events.limit_needed(needed)
        if misses:
            events.recompiling(self.name, misses, inputs, site)
        return True

    def _stance_allows_compiling(self, site: Site, inputs: tuple[Any, ...]) -> bool:
        if this_thread.is_in_reference_run:
            return False
        if _stance == "fail_on_recompile":
            failed = next((each.guards.get(each.probe(inputs)) for each in site.segments if not each.is_dead), None)
            cause = "it has not been compiled yet" if failed is None else f"this guard failed: {failed}"
            raise errors.RecompileRefusedError(f"The stance is {_stance!r}, and {self.name} needs compiling: {cause}")
        if _stance in DEFERRING and not self._has_run_eagerly:
            self._has_run_eagerly = True
            return False
        return _stance not in ("eager_on_recompile", "force_eager")

    def _report_limit(self, site: Site, text: str) -> None:
        if self.options.fullgraph:
            raise errors.RecompileLimitError(text)
        site.is_full = True
        if not self._warned:
            self._warned = True
            errors.warn(f"{text}\nNew variants run eagerly.")


def _put_first(site: Site, segment: Segment) -> Segment:
    """Move a segment to the front. A fallback goes last: it applies to every call, and would hide the others."""

    def rearranged(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        others = tuple(other for other in segments if other is not segment)
        if has_saved_tensor_hooks() and not segment.is_fallback:
            # A checkpoint repeats a call, and must meet the same segment although a more general one has come since.
            if segment in segments:
                return segments
            return tuple(sorted((*others, segment), key=lambda each: each.is_fallback))
        return (*others, segment) if segment.is_fallback else (segment, *others)

    site.change(rearranged)
    return segment


def _all() -> list[Dispatcher]:
    return [dispatcher for reference in _dispatchers.copy() if (dispatcher := reference()) is not None]


def reset_all() -> None:
    for dispatcher in _all():
        dispatcher.reset()


# The stance: whether calls use compiled code, and whether they may compile more. It holds for the whole process.

DEFERRING = ("eager_then_compile", "aot_eager_then_compile")
STANCES = ("default", "force_eager", "eager_on_recompile", "fail_on_recompile", *DEFERRING)

_stance = "default"
forces_eager = False  # read on every call


class set_stance(contextlib.ContextDecorator):
    """Change how all compiled functions behave. As torch's, it is a call, a context manager or a decorator.

    Guards are always checked and the back end stays, whatever the other arguments of torch's say.
    """

    def __init__(
        self, stance: str = "default", *, skip_guard_eval_unsafe: bool = False, force_backend: object = None
    ) -> None:
        if stance not in STANCES:
            raise errors.OptionError(f"Unknown stance {stance!r}. The valid ones are {', '.join(map(repr, STANCES))}.")
        self._stance = stance
        self._before = [_switch_to(stance)]
        self._is_entered = True

    def __call__(self, function: Any) -> Any:
        self.__exit__()
        return super().__call__(function)

    def __enter__(self) -> None:
        if not self._is_entered:
            self._before.append(_switch_to(self._stance))
        self._is_entered = False

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        if self._before:
            _switch_to(self._before.pop())


def _switch_to(stance: str) -> str:
    global _stance, forces_eager
    before, _stance, forces_eager = _stance, stance, stance == "force_eager"
    return before


class _Thread(threading.local):
    is_in_reference_run = False


this_thread = _Thread()


@contextlib.contextmanager
def reference_run() -> Iterator[None]:
    """Compile nothing on this thread, while it runs plain Python as the reference for a segment that inlined it all."""
    before = this_thread.is_in_reference_run
    try:
        this_thread.is_in_reference_run = True
        yield
    finally:
        this_thread.is_in_reference_run = before
