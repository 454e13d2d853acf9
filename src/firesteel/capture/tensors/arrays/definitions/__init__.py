"""NumPy's functions in terms of torch's. A definition gives only values: NumPy itself says all else of a result.

Start at `table.py`. Importing the package fills the table.
"""

from firesteel.capture.tensors.arrays.definitions import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
)
