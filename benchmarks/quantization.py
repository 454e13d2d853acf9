"""What each choice of `quantize=` is worth in accuracy. The linear layers of a real model are rounded in eager PyTorch.

python benchmarks/quantization.py {smollm,minilm,bert} [--tokens N]

Each row adds one choice to the row above it. A decoder's figure is the KL divergence from float32, and an encoder's is
one minus the mean cosine of its tokens' states.
"""

import argparse
import collections
import dataclasses
import functools
from pydoc_data.topics import topics

import torch
import transformers

from firesteel.runtime.ops import rounding
from firesteel.runtime.ops.quantized import hadamard

MODELS = {
    "smollm": (transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "bert": (transformers.AutoModel, "google-bert/bert-base-uncased"),
}
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())


@dataclasses.dataclass(frozen=True)
class Scheme:
    bits: int = 8
    weight_group: int | None = None  # None is a whole row
    input_group: int | None = None
    rotates: bool = False
    equalizes: bool = False
    reads_gains: bool = False
    searches: bool = False
    in_groups: tuple[str, ...] = ()  # the layers whose input has groups of 64 in any case
    wider: tuple[str, ...] = ("lm_head",)  # those that have 8 bits in any case


STEPS = {
    "int8, a scale for each row and token": {},
    "  rotated": {"rotates": True},
    "  equalized, with signs": {"equalizes": True},
    "  a norm's strong channels scaled back": {"reads_gains": True},
    "  groups after a gate and before the head": {"in_groups": ("down_proj", "lm_head")},
    "int4 in groups of 64, with the above": {"bits": 4, "weight_group": 64},
    "  scales fitted": {"searches": True},
    "  narrow siblings in int8": {"wider": ("lm_head", "k_proj", "v_proj")},
    "  last layers in int8": {"wider": ("lm_head", "k_proj", "v_proj", "29.mlp")},
    "  (not kept) the head in int4": {"wider": ("k_proj", "v_proj", "29.mlp")},
}
PEERS = {"as Q8_0": Scheme(8, 32, 32), "as Q4_0": Scheme(4, 32, 32)}


def rounded(values, bits, group, searches=False):
    groups = values.reshape(-1, group or values.shape[-1])
    if bits == 4 and not searches:
        scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
        return ((groups / scales).nan_to_num_(0).round_().clamp_(-8, 7) * scales).view_as(values)
    codes, scales = (
        rounding._to_nibbles(groups.clone(), groups.clone()) if bits == 4 else rounding._to_bytes(groups.clone())
    )
    return (codes * scales).view_as(values)


def linear(scheme, name, layer, factors, x):
    weight, block = layer.weight, rounding.BLOCK
    if scheme.rotates:
        factors = factors[scheme.reads_gains] if scheme.equalizes else 1 / block
        x, weight = hadamard(x * factors, block=block), hadamard(weight / (factors * block), block=block)
    is_wider = scheme.bits == 4 and any(part in name for part in scheme.wider)
    bits, group = (8, None) if is_wider else (scheme.bits, scheme.weight_group)
    x = rounded(x, 8, block if any(part in name for part in scheme.in_groups) else scheme.input_group)
    weight = torch.cat([rounded(rows, bits, group, scheme.searches) for rows in weight.split(256)])
    return torch.nn.functional.linear(x, weight, layer.bias)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader, source = MODELS[options.model]
    model = loader.from_pretrained(source, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(TEXT, max_length=options.tokens, truncation=True, return_tensors="pt").input_ids
    is_decoder = options.model == "smollm"
    run = lambda: model(ids, **{"logits_to_keep": options.tokens // 2} if is_decoder else {})[0][0]

    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    gains = {}  # by the result of each norm
    norms = [each for each in model.modules() if "Norm" in type(each).__name__]
    readers = collections.defaultdict(list)  # of each input, which then share its factors
    hooks = [each.register_forward_pre_hook(lambda layer, x: readers[x[0]].append(layer)) for each in layers.values()]
    hooks += [each.register_forward_hook(lambda norm, _, y: gains.update({y: norm.weight})) for each in norms]
    want = run()
    for hook in hooks:
        hook.remove()
    factors = {}  # without the gain, and with it
    for x, family in readers.items():
        weights = [layer.weight for layer in family]
        factors |= dict.fromkeys(family, [rounding.input_factors(*weights, gain=each) for each in (None, gains.get(x))])

    schemes, scheme = dict(PEERS), Scheme()
    for title, change in STEPS.items():
        scheme = dataclasses.replace(scheme, **change)
        if is_decoder or change.keys().isdisjoint({"in_groups", "wider"}):
            schemes[title] = scheme
    for title, scheme in schemes.items():
        for name, layer in layers.items():
            layer.forward = functools.partial(linear, scheme, name, layer, factors[layer])
        got = run()
        if is_decoder:
            loss = (want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1)
        else:
            loss = 1 - torch.cosine_similarity(got, want, -1)
        print(f"{title:44}{loss.mean():9.5f}   worst {loss.max():.4f}", flush=True)


if __name__ == "__main__":
    main()
