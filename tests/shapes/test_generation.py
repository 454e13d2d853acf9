"""transformers' `generate` and padded batches run compiled, in a few graphs, and give eager's results."""

import pytest
import torch
import transformers
from tensor_harness import agree

import firesteel

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama():
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, pad_token_id=0, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config).eval()


def prompt(rows, length):
    ids = torch.randint(3, 64, (rows, length))
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "max_new_tokens": 6, "min_new_tokens": 6}


def by_module(compile, model):
    return compile(model)


def by_forward(compile, model):
    model.forward = compile(model.forward)
    return model


@pytest.mark.parametrize(
    ("how", "rows", "settings"),
    [
        (by_module, 1, {"do_sample": False}),
        (by_forward, 2, {"do_sample": True, "top_k": 20}),
        (by_forward, 1, {"num_beams": 3}),
        (by_module, 2, {"do_sample": False, "cache_implementation": "static"}),
        pytest.param(by_forward, 1, {"num_beams": 2, "cache_implementation": "static"}, marks=pytest.mark.slow),
    ],
)
def test_generate_gives_eagers_tokens(how, rows, settings):
    def scenario(compile):
        return how(compile, llama()).generate(**prompt(rows, 7), **settings)

    counts = agree(scenario, fullgraph=True)
    assert (counts["graphs"], counts["reruns"]) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "cache", "graphs"), [(None, None, 3), (True, None, 2), (None, "static", 4)])
def test_prompts_of_many_lengths(dynamic, cache, graphs):
    def scenario(compile):
        model = compile(llama())
        return [model.generate(**prompt(1, n), do_sample=False, cache_implementation=cache) for n in (5, 9, 3, 14)]

    assert agree(scenario, fullgraph=True, dynamic=dynamic)["graphs"] <= graphs


@torch.no_grad()
def test_a_static_cache_is_written_in_place():
    model = llama()
    cache, fast = transformers.StaticCache(config=model.config, max_cache_len=512), firesteel.compile(model)
    model(torch.tensor([[3, 4]]), cache=cache)
    keys = cache.layers[0].keys
    address = keys.data_ptr()
    for token in (5, 6):
        fast(torch.tensor([[token]]), cache=cache)
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(torch.tensor([[7]]), cache=cache)
    assert cache.layers[0].keys is keys and keys.data_ptr() == address
    assert keys[0, 0].any(1).sum() == 5
    assert not [
        event.name for event in profile.events() if list(keys.shape) in event.input_shapes and "copy" in event.name
    ]


@pytest.mark.slow
@torch.no_grad()
def test_forty_padded_batches_make_at_most_four_graphs():
    def scenario(compile):
        fast, seen = compile(transformers.BertModel(transformers.BertConfig(**SIZES)).eval()), []
        for _ in range(40):
            lengths = torch.randint(2, 201, (int(torch.randint(1, 7, ())), 1))
            mask = (torch.arange(lengths.max()) < lengths).long()
            seen.append(fast(input_ids=torch.randint(64, mask.shape), attention_mask=mask).last_hidden_state)
        return seen

    assert agree(scenario, fullgraph=True)["graphs"] <= 4
