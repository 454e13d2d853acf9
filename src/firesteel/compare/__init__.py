"""Compares numerical results, for verification, `firesteel.testing` and `firesteel.passes`. Start at `comparator`."""
