"""The tests of CPython that fail when compiled, by reason. They look at the interpreter, not at the language."""

EXPECTED = {
    "it follows lines with `sys.settrace`": [
        "exceptions::PEP626Tests.*",
        "patma::TestTracing.*",
    ],
    "it inspects frames or tracebacks": [
        "contextlib::TestExitStack.test_exit_exception_traceback",
        "generators::GeneratorStackTraceTest.*",
        "raise::TestTraceback.test_accepts_traceback",
        "raise::TestTracebackType.test_attrs",
        "yield_from::TestPEP380Operation.test_delegator_is_visible_to_debugger",
    ],
    "it inspects the frame of a generator, which is that of the code that drives it": [
        "contextlib::ContextManagerTestCase.test_contextmanager_trap_second_yield",
        "contextlib::ContextManagerTestCase.test_contextmanager_trap_yield_after_throw",
        "generators::YieldFromTests.test_generator_gi_yieldfrom",
    ],
    "it mocks `builtins.int` across a break, and so breaks the library that writes the code to resume its frame": [
        "builtin::TestBreakpoint.test_envar_good_path_builtin",
    ],
    "it counts references": [
        "enumerate::TestReversed.test_bug1229429",
    ],
    "it measures the size of an object": [
        "dict::DictTest.test_splittable_popitem",
    ],
    "it expects the memory of a dead tuple to be used again": [
        "enumerate::*.test_tuple_reuse",
        "itertools::TestBasicOps.test_*_tuple_reuse",
    ],
    "it expects two equal strings to be two objects": [
        "operator::*OperatorTestCase.test_is",
        "operator::*OperatorTestCase.test_is_not",
    ],
}
