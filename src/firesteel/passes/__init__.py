"""Tools for writing passes, which are functions from `torch.fx.GraphModule` to `GraphModule`."""

from firesteel.passes.chaining import Pass, chain

__all__ = ["Pass", "chain"]
