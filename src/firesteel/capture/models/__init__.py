"""Models of Python's builtins and standard library. Importing this registers them."""

from firesteel.capture.models import (  # noqa: F401
    builders,
    classes,
    descriptors,
    errors,
    folds,
    frames,
    functions,
    identity,
    iterators,
    lazy,
    library,
    mappings,
    numbers,
    operators,
    own,
    sequences,
    sets,
    shortcuts,
    twins,
)
