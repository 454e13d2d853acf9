"""Polyfills: builtins written in Python, which the tracer traces and segments run."""
