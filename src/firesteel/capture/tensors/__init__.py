"""The part of capture that knows torch."""
