"""Tools for writing passes, which are functions from `torch.fx.GraphModule` to `GraphModule`."""

from firesteel.passes.chaining import Pass, chain
from firesteel.passes.decorators import checked, checked_at_batch_size, logged, relaxed, timed
from firesteel.report.logs import register_artifact

__all__ = ["Pass", "chain", "checked", "checked_at_batch_size", "logged", "register_artifact", "relaxed", "timed"]
