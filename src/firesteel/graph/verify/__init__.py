"""Checks compiled graphs against the graphs that they were made from, and finds what is at fault."""
