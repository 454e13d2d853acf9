"""The wrapper's IR: a list of steps around one call of the forward graph. It refers to no fake and no FX node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from firesteel.runtime.autograd.eager_graph import Recipe
from firesteel.runtime.autograd.node import ClusterInfo, CustomBackward
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.records import record
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.operators import Operator

# Values. Wherever a field says `Any`, these may be nested in tuples, lists and dicts, among constants.


@record
class InputRef:
    position: int


@record
class ResultRef:
    position: int  # among the results of the forward graph


@record
class LocalRef:
    name: str


@record
class ViewOf:
    base: Expression
    op: Operator
    args: tuple[Any, ...]  # after the base


@record
class AliasOf:
    """A view of all of a tensor, which shares its history and its version counter."""

    base: Expression


@record
class Detached:
    """An alias with no history, which shares the version counter."""

    base: Expression


@record
class Untracked:
    """An alias with no history, and a version counter of its own: `.data`."""

    base: Expression


@record
class ShapeOf:
    sizes: list[Any]  # of a `torch.Size`


@record
class Junction:
    """A new tensor with no memory, at which the gradients of several clusters will meet."""

    sizes: list[Any]
    dtype: torch.dtype
    device: torch.device
    is_leaf: bool = False  # it requires gradients, and stands for a leaf that only the graph knows


@record
class HistoryOf:
    """A junction with the history that an input has before it is written."""

    source: InputRef


Variable: TypeAlias = InputRef | ResultRef | LocalRef
Expression: TypeAlias = Variable | ViewOf | AliasOf | Detached | Untracked


# Steps on tensors


@record
class CheckWritable:
    """Raise, ahead of any write, if eager would refuse a write to one of these."""

    inputs: list[InputRef]
    with_history: bool  # autograd records the write


@record
class CallForward:
    arguments: list[InputRef | Untracked]
    result_count: int
    disables_autocast: bool
    enters_inference_mode: bool
    normal_results: tuple[ResultRef, ...] = ()  # which eager makes outside inference mode, as `torch.func.grad` does


@record
class Assign:
    target: Variable
    value: Expression | HistoryOf | Junction


@record
class WritePart:
    """Have ATen write a part of an input, as `functional.update` does with these arguments."""

    target: Untracked
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@record
class CopyBack:
    """Store an input's new value, in such a way that it gets the value's history."""

    target: InputRef
    value: Variable


# Steps on autograd's graph


@record
class AttachBackward:
    """Hand a cluster to autograd: give `results` a history that leads to `upstream`."""

    cluster: int  # a key of `Wrapper.clusters`
    results: tuple[Variable, ...]
    upstream: tuple[Variable, ...]


@record
class AttachCustomBackward:
    """Do the same for a user's `autograd.Function`."""

    backward: CustomBackward  # its fields hold values of this IR
    results: tuple[Variable, ...]
    upstream: tuple[Variable, ...]
    saved: tuple[Expression, ...]


@record
class WatchVersions:
    """Have the cluster that gave `result` refuse to run after a further write to one of these inputs."""

    result: Variable
    inputs: list[InputRef]


# Steps on the thread's state


@record
class SetGradMode:
    enabled: bool


@record
class SetModes:
    """Leave the grad and autocast modes as the captured graph does."""

    modes: Modes  # `autocast_depth` is relative to the start of the call


@record
class TryFinally:
    body: list[WrapperStep]
    cleanup: WrapperStep


@record
class UndoDrawsOnError:
    body: list[WrapperStep]
    streams: tuple[Stream, ...]
    written: tuple[int, ...]  # the inputs that a second run, which repeats the draws, must get copies of


WrapperStep: TypeAlias = (
    (CheckWritable | CallForward | Assign | WritePart | CopyBack)
    | (AttachBackward | AttachCustomBackward | WatchVersions)
    | (SetGradMode | SetModes | TryFinally | UndoDrawsOnError)
)


@record
class WrappedCluster:
    graph: str | None  # the name of its backward graph, if it has one
    scalars: tuple[Variable, ...]
    saved: tuple[Expression, ...]
    info: ClusterInfo
    recipe: Recipe


@record
class Wrapper:
    input_count: int
    steps: list[WrapperStep]
    outputs: tuple[Any, ...]
    clusters: Mapping[int, WrappedCluster]

    @property
    def is_trivial(self) -> bool:
        """Whether it only calls the forward graph, and returns what that returns."""
        call = CallForward(list(map(InputRef, range(self.input_count))), len(self.outputs), False, False)
        return self.steps == [call] and self.outputs == tuple(map(ResultRef, range(len(self.outputs))))
