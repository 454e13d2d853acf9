import gc
import inspect
import sys
import traceback
import types
import weakref

import language_samples
import pytest
from listing_evaluator import Evaluator

from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.instructions import Op, live_slots, stack_depths
from firesteel.capture.bytecode.resume import finish
from firesteel.capture.bytecode.versions import UndecodableError
from firesteel.runtime.polyfills.operations import NULL

EFFECTS = {Op.APPLY, Op.CALL, Op.CALL_STAR}
SETTLING = {Op.POP, Op.COPY, Op.SWAP, Op.NULL, Op.CONST, Op.SPREAD, Op.JUMP, Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT}


def outcome(run):
    log = []
    try:
        result = run(log)
    except Exception as error:
        result = type(error), str(error), repr(error.__context__), repr(error.__cause__)
    return log, result, sys.exception()


def index_of_line(listing, offset):
    line = listing.code.co_firstlineno + offset
    return next(index for index, each in enumerate(listing.instructions) if each.line == line)


@pytest.mark.parametrize("sample", language_samples.SAMPLES, ids=lambda sample: sample.__name__)
def test_equals_cpython_wherever_it_takes_over(sample):
    expected = outcome(sample)
    evaluator = Evaluator(sample.__globals__)
    assert outcome(lambda log: evaluator.call(sample, [log])) == expected
    assert evaluator.chances > 20
    for chance in range(evaluator.chances):
        assert outcome(lambda log: Evaluator(sample.__globals__, chance).call(sample, [log])) == expected, chance


def functions_in(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            if constant.co_flags & inspect.CO_OPTIMIZED and constant.co_name != "__annotate__":
                yield constant
            yield from functions_in(constant)


@pytest.mark.parametrize("module", ["contextlib", "dataclasses", "tarfile", "_collections_abc"])
def test_listings_of_the_standard_library_are_well_formed(module):
    path = __import__(module).__file__
    with open(path, encoding="utf-8") as file:
        codes = list(functions_in(compile(file.read(), path, "exec")))
    assert len(codes) > 40
    for code in codes:
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            continue
        instructions = decode(code).instructions
        depths = stack_depths(instructions)  # checks that paths agree
        settling = False
        for index, each in enumerate(instructions):
            settling &= each.offset is None and index in depths
            if settling and each.op is not Op.RERAISE:
                assert each.op in SETTLING, (code, each)
            settling = (settling or each.op in EFFECTS) and each.op not in (Op.JUMP, Op.RERAISE)
            if each.offset is not None and index in depths:
                assert 0 <= depths[index] <= code.co_stacksize, (code, each)


def test_long_jumps_and_many_slots():
    lines = "".join(f"        v{number} = {f'v{number - 1}' if number else 'i'} + {number}\n" for number in range(300))
    namespace = {}
    exec(f"def wide():\n    for i in range(2):\n{lines}    return (lambda: v299 + i)()", namespace)
    wide = namespace["wide"]
    for chance in (None, 0, 700, 1400, 2900):
        assert Evaluator(namespace, chance).call(wide) == wide()


def test_what_cannot_be_decoded_says_why():
    async def coroutine():
        pass

    def groups():
        try:
            print()
        except* ValueError:
            pass

    with pytest.raises(UndecodableError, match="asynchronous"):
        decode(coroutine.__code__)
    with pytest.raises(UndecodableError, match=r"except\* on line"):
        decode(groups.__code__)


def test_the_cache_goes_by_identity_and_lets_code_die():
    first, second = (eval(compile("lambda x: x + 1", name, "eval")) for name in ("first.py", "second.py"))
    assert decode(first.__code__) is decode(first.__code__)
    assert decode(second.__code__).code.co_filename == "second.py"
    instructions = decode(first.__code__).instructions
    assert finish(decode(first.__code__), 0, {}, [1], [], None) == 2
    assert decode(first.__code__).instructions is instructions
    watched = weakref.ref(first.__code__)
    del first
    gc.collect()
    assert watched() is None


def test_live_slots():
    def function(a, b, unused, fallback, shared):
        try:
            b = a + 1
        except TypeError:
            return fallback
        del a
        return lambda: shared, b

    def reflective(a, b):
        return locals()

    def live(function, line):
        listing = decode(function.__code__)
        return {listing.slot_names[slot] for slot in live_slots(listing, index_of_line(listing, line))}

    assert live(function, 2) == {"a", "fallback", "shared"}
    assert live(function, 5) == {"b", "shared"}
    assert live(reflective, 1) == {"a", "b"}


def test_a_resumed_frame_looks_like_the_original():
    def function(a, *rest, flag):
        cell = unbound = None
        frame = sys._getframe()
        return sorted(locals()), frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno, lambda: cell

    listing = decode(function.__code__)
    slots = [{"a": 1, "rest": (), "flag": 2, "cell": types.CellType(3)}.get(name, NULL) for name in listing.slot_names]
    names, *place, peek = finish(listing, index_of_line(listing, 2), globals(), slots, [], None)
    assert (names, peek()) == (["a", "cell", "flag", "frame", "rest"], 3)
    assert place == list(function(1, flag=2)[1:4])


def test_a_thrown_error_points_at_the_users_expression():
    def function(a):
        return 1 + len(a)

    def last_frame(run):
        with pytest.raises(TypeError) as caught:
            run()
        frame = traceback.extract_tb(caught.value.__traceback__)[-1]
        return frame.name, frame.lineno, frame.colno, frame.end_colno

    listing = decode(function.__code__)
    after_call = 1 + [each.op for each in listing.instructions].index(Op.CALL)
    resumed = last_frame(lambda: finish(listing, after_call, globals(), [5], [1], None, TypeError()))
    assert resumed == last_frame(lambda: function(5))


def test_the_callers_exception_outlives_a_resumed_handler():
    def function():
        try:
            raise KeyError
        except KeyError:
            pass
        return sys.exception()

    listing = decode(function.__code__)
    try:
        raise ValueError
    except ValueError as outer:
        assert finish(listing, index_of_line(listing, 4), globals(), [], [None], KeyError()) is outer
        assert sys.exception() is outer
