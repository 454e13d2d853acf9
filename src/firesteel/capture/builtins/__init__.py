"""Models of Python's builtins and standard library. Importing this registers them."""

from firesteel.capture.builtins import (  # noqa: F401
    classes,
    descriptors,
    exceptions,
    folds,
    functions,
    identity,
    introspection,
    iterators,
    lazy_iterators,
    mappings,
    module_shortcuts,
    numbers,
    operator_dispatch,
    own,
    pure_python,
    sequences,
    sets,
    stdlib,
)
from firesteel.capture.emit import reconstruct  # noqa: F401
