"""The part of the tracer that knows torch. Importing it registers its models."""

from firesteel.capture.tensors import (
    allowed,  # noqa: F401
    arrays,  # noqa: F401
    assertions,  # noqa: F401
    autograd,  # noqa: F401
    compiler_marks,  # noqa: F401
    control,  # noqa: F401
    fast_paths,  # noqa: F401
    literals,  # noqa: F401
    metadata,  # noqa: F401
    modes,  # noqa: F401
    modules,  # noqa: F401
    operators,  # noqa: F401
    optimizers,  # noqa: F401
    symbolic_forms,  # noqa: F401
    torch_ops,  # noqa: F401
    transforms,  # noqa: F401
)
