"""The part of the tracer that knows torch. Importing it registers its models."""

from firesteel.capture.tensors import literals, metadata, modes, operators

__all__ = ["literals", "metadata", "modes", "operators"]
