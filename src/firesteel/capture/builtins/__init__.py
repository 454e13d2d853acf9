"""Models and polyfills of Python's builtins and standard library. Importing this package registers them.

A *model* is a function of the tracer and the call's values. A *polyfill* is plain Python that is traced in the
builtin's place. Start at `operator_dispatch.py`. `lru_cache` has its model in `capture/cached_calls.py`.
"""

# These import the others.
from firesteel.capture.builtins import exceptions, iterable_consumers, iteration, standard_library  # noqa: F401
