"""Python that is both traced and run for real, and the helpers that segments call for the standard library.

It lies outside `capture/` because segments from the disk cache need it. Start at `operations.py`.
"""
