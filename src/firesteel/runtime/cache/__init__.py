"""Whole segments in the disk cache, so that a warm start needs no compiler stage."""
