"""Tools for writing passes, which are functions from `torch.fx.GraphModule` to `GraphModule`."""

from firesteel.passes.chaining import Pass, chain
from firesteel.passes.wrappers import checked, checked_at_batch_size, logged, relaxed, timed

__all__ = ["Pass", "chain", "checked", "checked_at_batch_size", "logged", "relaxed", "timed"]
