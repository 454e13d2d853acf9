"""`quantize=`: chooses a type for each layer of a frozen graph, and rewrites the layer to multiply codes.

What happens to a weight is written as calls on it, which freezing then folds. `docs/internals/quantization.md` has the
reasons for each choice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from torch import Tensor, fx
from torch.fx import Node

from firesteel.derivations import content_key
from firesteel.errors import OptionError, warn
from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.geometry import same_sizes
from firesteel.graph.nodes import is_pointwise, is_view, op_name, storage_owner
from firesteel.graph.optimize.freezing import evaluate, fold_constants
from firesteel.graph.optimize.layers import Convolution, Layer, Linear, Lookup, find_layers, label_of, names_of
from firesteel.graph.optimize.quantized_layers import Rewriter, matrix_sizes, takes_patches, weight_key
from firesteel.options import Options
from firesteel.report import events
from firesteel.report.journal import LayerType
from firesteel.runtime.ops import rounding
from firesteel.support.fx_nodes import is_tensor, meta, operand, placeholders, stack_of, tensor_of
from firesteel.support.lines import format_stack
from firesteel.torch_api.symbolic import depends_on_data

LEAST_DEPTH, LEAST_OUTPUTS, LEAST_CHANNELS = 32, 16, 8  # in a smaller layer, quantizing the input costs all it saves
COLOURS, WIDE_WINDOW = 3, 128  # but an image's first convolution gains, if it sums so many terms
LEAST_VOCABULARY = 4096
LAST_SHARE = 1 / 32  # of the weights: those nearest the output, whose errors no later layer averages out
ROUTER_STEPS = 6  # from a layer to the `topk` that it decides
MOST_ASSESSED = 20_000
NOT_FROZEN = "its weight is not frozen"

_assessed: dict[Hashable, tuple[int | None, float | None]] = {}  # for the later graphs of a model


def name_weights(captured: fx.GraphModule, inputs: Sequence[Node], *, trains: bool) -> None:
    """Pass the names of parameters on to the inputs of the ATen graph. Only what has a name can be a layer."""
    if trains:
        remedy = "Call the model under torch.no_grad() or torch.inference_mode(), or train it without quantize."
        stack = next(filter(None, map(stack_of, reversed(captured.graph.nodes))), ())
        raise OptionError(f"quantize is for inference, and this call needs gradients. {remedy}\n{format_stack(stack)}")
    for given, node in zip(placeholders(captured.graph), inputs):
        meta(node)["names"] = meta(given).get("names", ())


def quantize(builder: GraphBuilder, options: Options) -> None:
    layers = list(find_layers(builder))
    kept = {layer.node: reason for layer in layers if (reason := _reason_to_keep(layer, options))}
    if NOT_FROZEN in kept.values():
        causes = "were made under torch.inference_mode(), keep changing, or are in a repeated block with a graph break"
        warn(f"quantize leaves some layers in float: their weights {causes}. firesteel.explain shows the breaks.")
    candidates = [layer for layer in layers if layer.node not in kept]
    head = _head_among(candidates)
    wider = _sensitive(candidates, head) if options.quantize == "int4" else {}
    bits: dict[Node, int] = {}
    rows = {layer.node: _row(layer, None, None, kept[layer.node]) for layer in layers if layer.node in kept}
    for layer in candidates:
        least = 4 if options.quantize == "int4" and layer.node not in wider else 8
        needed, error = _assess(builder, layer, least)
        suffers = f"its error in {'int4' if needed else 'int8'} is too large"
        rows[layer.node] = _row(layer, needed, error, wider.get(layer.node, "") if needed == least else suffers)
        if needed:
            bits[layer.node] = needed
    events.layers_quantized([*(rows[layer.node] for layer in layers), *_unread(builder, layers)])

    rewriter = Rewriter(builder)
    for family in _families([layer for layer in candidates if layer.node in bits]):
        in_groups = head in family or _is_gated(family[0].x)
        rewriter.rewrite(family, [bits[layer.node] for layer in family], in_groups=in_groups)
    fold_constants(builder)


def _assess(builder: GraphBuilder, layer: Layer, least: int) -> tuple[int | None, float | None]:
    """Return the bits that a layer's weights need, and if anyone listens, their error."""
    owner, view = weight_key(layer)
    content = content_key(builder.constants[str(owner.target)])
    if known := _assessed.get(key := (content, view, least, events.wants_layers())):
        return known
    groups = layer.settings["groups"] if isinstance(layer, Convolution) and not takes_patches(layer) else None
    with builder.before(layer.node):
        weight = Rewriter(builder).weight_of(layer)
    bits = evaluate(builder, rounding.bits_needed, weight, least=least, groups=groups)
    is_heard = bits and events.wants_layers()
    error = evaluate(builder, rounding.rounding_error, weight, bits=bits, groups=groups) if is_heard else None
    for node in reversed(builder.added):
        builder.graph.erase_node(node)
    if len(_assessed) > MOST_ASSESSED:
        _assessed.clear()
    if content:
        _assessed[key] = bits, error
    return bits, error


def _families(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Gather the plain linear layers that read one input, in the order of the first of each family."""
    families: defaultdict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        is_plain = isinstance(layer, Linear) and layer.experts is None and not layer.is_on_the_left
        families[(layer.x,) if is_plain else layer.node].append(layer)
    return list(families.values())


# Layers that stay as they are


def _reason_to_keep(layer: Layer, options: Options) -> str | None:
    weight = tensor_of(layer.weight)
    outputs, depth = matrix_sizes(layer)
    if any(map(options.excludes, names_of(layer.weight))):
        return "it is excluded"
    if weight.device.type != "cpu":
        return "only the CPU has integer kernels"
    if depth < LEAST_DEPTH or outputs < LEAST_OUTPUTS or not weight.numel():
        return "it is too small to gain"
    if storage_owner(layer.weight).op != "get_attr":
        return NOT_FROZEN
    if 0 in [size for each in (layer.x, layer.node) for size in tensor_of(each).shape if isinstance(size, int)]:
        return "its input is empty"
    if isinstance(layer, Convolution):
        if any(not isinstance(size, int) and depends_on_data(size) for size in tensor_of(layer.x).shape):
            return "the size of its input depends on data"
        is_wide_window = layer.settings["groups"] == 1 and weight.shape[1] >= COLOURS and depth >= WIDE_WINDOW
        if weight.shape[1] < LEAST_CHANNELS and not is_wide_window:
            return "it has too few channels to gain"
        if weight.ndim == 3 and not takes_patches(layer):
            return "the steps of its sequence would share a scale"
    if isinstance(layer, Linear):
        if not all(isinstance(each, int | float) and each for each in (layer.alpha, layer.beta)):
            return "its alpha or beta is 0, or changes"
        if outputs < depth and _leads_to_a_choice(layer.node, ROUTER_STEPS):
            return "it is a router, whose errors would choose other experts"
    return None


def _leads_to_a_choice(node: Node, steps: int) -> bool:
    passes_on = lambda user: is_view(user) or is_pointwise(user) or op_name(user) == "_softmax"
    later = (user for user in node.users if steps and passes_on(user))
    return "topk" in map(op_name, node.users) or any(_leads_to_a_choice(user, steps - 1) for user in later)


# Layers that need more care


def _head_among(layers: Sequence[Layer]) -> Layer | None:
    """Find the layer that scores a vocabulary. Its errors go straight into the logits."""
    linear = [layer for layer in layers if isinstance(layer, Linear)]
    if not linear:
        return None
    outputs, depth = matrix_sizes(linear[-1])
    is_tied = any(isinstance(layer, Lookup) and weight_key(layer) == weight_key(linear[-1]) for layer in layers)
    return linear[-1] if is_tied or outputs >= max(LEAST_VOCABULARY, 4 * depth + 1) else None


def _sensitive(layers: Sequence[Layer], head: Layer | None) -> dict[Node, str]:
    """Return the layers that keep 8 bits where others get 4, each with the reason."""
    wider = {head.node: "it scores a vocabulary"} if head else {}
    for layer in layers:
        if isinstance(layer, Lookup):
            wider[layer.node] = "a lookup reads too little to gain from fewer bits"
        elif isinstance(layer, Convolution) and not takes_patches(layer):
            wider[layer.node] = "such a convolution has no 4-bit kernel"
    others = [layer for layer in layers if layer.node not in wider]
    for family in _families(others):
        widest = max(matrix_sizes(layer)[0] for layer in family)
        narrow = [layer.node for layer in family if 2 * matrix_sizes(layer)[0] <= widest]
        wider |= dict.fromkeys(narrow, "it is narrow beside its siblings, so more bits cost little")
    budget = LAST_SHARE * sum(tensor_of(layer.weight).numel() for layer in others)
    for layer in reversed(others):
        if (budget := budget - tensor_of(layer.weight).numel()) < 0:
            break
        wider[layer.node] = "it is among the last layers"
    return wider


def _is_gated(x: Node) -> bool:
    """Tell whether an input is the product of two projections, as in SwiGLU. That has far heavier tails than either."""
    while op_name(x) in ("view", "unsqueeze", "clone", "_to_copy", "copy"):
        x = operand(x, op_name(x) == "copy")
    factors = [each for each in x.args if is_tensor(each) and same_sizes(tensor_of(each).shape, tensor_of(x).shape)]
    if op_name(x) != "mul" or len(factors) != 2:
        return False
    operands = lambda node: node.all_input_nodes if is_pointwise(node) else ()
    first, second = ({node for node in ancestors([each], (), operands) if not is_pointwise(node)} for each in factors)
    return first != second


# The list for the user


def _row(layer: Layer, bits: int | None, error: float | None, reason: str) -> LayerType:
    sizes = tuple(tensor_of(storage_owner(layer.weight)).shape)
    kind = f"int{bits}" if bits else _type_name(tensor_of(layer.weight))
    return LayerType(label_of(layer.weight), sizes, kind, error, reason)


def _unread(builder: GraphBuilder, layers: Sequence[Layer]) -> list[LayerType]:
    """List the large matrices that belong to no layer, such as those of a custom operator or a loop's body."""
    known = {storage_owner(layer.weight) for layer in layers}
    weights = [node for node in builder.graph.nodes if meta(node).get("names") and node not in known]
    read = [(node, tensor_of(node)) for node in weights if not all(map(is_pointwise, node.users))]
    large = [(node, value) for node, value in read if sum(size >= LEAST_DEPTH for size in value.shape) > 1]
    reason = "what reads it has no quantized form"
    return [LayerType(label_of(node), tuple(value.shape), _type_name(value), None, reason) for node, value in large]


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
