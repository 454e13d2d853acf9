"""Reconstructs NumPy's objects. Only import this once NumPy is imported."""

import numpy

from firesteel.capture.emit.epilogue import EpilogueWriter, builds
from firesteel.capture.emit.reconstruct import build_lazy
from firesteel.capture.interpreter.values import Virtual
from firesteel.capture.tensors.arrays.values import TENSOR, Scalar, require_shared

builds(numpy.errstate)(build_lazy)


@builds(numpy.ndarray, Scalar)
def build_array(writer: EpilogueWriter, value: Virtual) -> str:
    require_shared(writer.tracer, value)
    array = f"{writer.name(value.fields[TENSOR])}.numpy()"
    return writer.define(value, array if value.cls is numpy.ndarray else f"{array}[()]")
