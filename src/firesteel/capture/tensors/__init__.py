"""The part of the tracer that knows torch. Importing it registers its models."""

from firesteel.capture.tensors import (  # noqa: F401
    allowed,
    arrays,
    assertions,
    autograd,
    compiler_marks,
    control,
    fast_paths,
    library,
    literals,
    metadata,
    modes,
    modules,
    operators,
    optimizers,
    symbolic_forms,
    transforms,
)
