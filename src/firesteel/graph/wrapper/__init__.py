"""The wrapper around a functional graph."""
