"""What one turn hands to the next, as learned from the changes that a turn makes."""

from dataclasses import dataclass, field

from torch import Tensor

from firesteel.capture.interpreter import attributes
from firesteel.capture.interpreter.values import Concrete, Value
from firesteel.capture.rolling.index import present_value
from firesteel.capture.rolling.state import Changes, Differs, Path, Unrollable
from firesteel.capture.tensors.recording.op_arguments import fake_of
from firesteel.capture.tensors.recording.recorded_ops import scalars_in
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


@dataclass
class Carries:
    """Places, by what they hold."""

    tensors: set[Path] = field(default_factory=set)
    floats: set[Path] = field(default_factory=set)
    steps: dict[Path, int] = field(default_factory=dict)  # of the induction variables
    replaced: set[Path] = field(default_factory=set)
    lists: dict[Path, bool] = field(default_factory=dict)  # whether each grows at its front
    looks_back: dict[Path, int] = field(default_factory=dict)  # how many of a list's newest items a turn reads

    def learn(self, tracer: TorchTracer, changes: Changes) -> bool:
        """Add what a turn has changed, and tell whether any of that is new. Raise if it cannot be carried."""
        known = set(self.paths()), set(self.replaced)
        for path, (old, (new, _)) in changes.leaves.items():
            cls = tracer.env.type_of(old)
            if cls is not tracer.env.type_of(new) or cls not in (Tensor, float, int):
                raise Differs(f"`{path}` changes, and is not a tensor or a number in every turn")
            if cls is Tensor:
                require_alike(tracer, path, old, new)
            if cls is not int:
                (self.tensors if cls is Tensor else self.floats).add(path)
            elif path not in self.steps:
                before, after = present_value(old), present_value(new)
                if before is None or after is None:
                    raise Unrollable(f"`{path}` is an int that depends on the data of a tensor")
                self.steps[path] = after - before
        for path, growth in changes.grown.items():
            tensors_in(tracer, growth.item)
            self.lists.setdefault(path, growth.at_front)
        self.replaced |= changes.replaced
        return known != (self.paths(), self.replaced)

    def paths(self) -> set[Path]:
        return {*self.tensors, *self.floats, *self.steps, *self.lists}


def require_alike(tracer: TorchTracer, path: Path, *tensors: Value) -> None:
    old, new = (fake_of(tracer, tensor) for tensor in tensors)
    if not all(tracer.graph.inputs.is_backed(scalar) for fake in (old, new) for scalar in scalars_in(fake)):
        raise Differs(f"the size of `{path}` is not known ahead of the loop")
    for name in ("dtype", "device", "requires_grad", "ndim", "shape"):
        if getattr(old, name) != getattr(new, name):
            raise Differs(f"the {name} of `{path}` changes")
    if old.stride() != new.stride():
        raise Differs(f"the strides of `{path}` change")
    for tensor in tensors:
        if (isinstance(tensor, Concrete) or tensor.fields) and attributes.instance_table(tracer, tensor).entries():
            raise Differs(f"`{path}` has attributes")


def tensors_in(tracer: TorchTracer, item: Value) -> list[Value]:
    """Return the tensors of a list's new item, which is one tensor or a tuple of them."""
    tensors = tracer.unpack(item) if tracer.env.type_of(item) is tuple else [item]
    if not tensors or not all(tracer.env.type_of(each) is Tensor and not each.fields for each in tensors):
        raise Differs("each turn adds something other than tensors to a list")
    return tensors
