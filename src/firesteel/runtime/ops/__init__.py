"""Operators and helpers that compiled graphs call."""
