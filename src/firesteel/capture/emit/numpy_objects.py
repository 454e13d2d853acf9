"""Reconstructs NumPy's objects. Only import this once NumPy is imported."""

import numpy

from firesteel.capture.emit.epilogue import EpilogueWriter, builds
from firesteel.capture.emit.reconstruct import build_lazy
from firesteel.capture.interpreter.values import Virtual
from firesteel.capture.tensors.arrays.values import TENSOR, Scalar, require_shared
from firesteel.runtime.polyfills.arrays import array_over

builds(numpy.errstate)(build_lazy)


@builds(numpy.ndarray, Scalar)
def build_array(writer: EpilogueWriter, value: Virtual) -> str:
    require_shared(writer.tracer, value)
    tensor = writer.name(value.fields[TENSOR])
    if value.cls is numpy.ndarray:
        return writer.define(value, f"{writer.refer_to(array_over)}({tensor})")
    return writer.define(value, f"{tensor}.numpy()[()]")
