"""Lowering: from ATen operators to lazy tensors whose elements are terms."""
