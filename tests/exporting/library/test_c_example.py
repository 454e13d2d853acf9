"""examples/decode: a real export, built into a C program, decodes as eager PyTorch does. On each target."""

import runpy
import warnings
from pathlib import Path

import pytest
import toolchains
import torch
import transformers

EXAMPLE = Path(__file__).parents[3] / "examples" / "decode"
PROMPT, CONTEXT = [5, 17, 99, 3, 42, 8, 61], 32


def greedy(model, count):
    tokens = list(PROMPT)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize("toolchain", toolchains.ALL)
def test_the_example_decodes(toolchain, tmp_path):
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1, vocab_size=4096)
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.3, **sizes)  # whose head is worth a team
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path / "decoder"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The export .* was not run")
        runpy.run_path(str(EXAMPLE / "export_decoder.py"))["export"](model, folder, CONTEXT, target=toolchain.target)
    program = toolchain.build(EXAMPLE / "decode.c", tmp_path / "decode", folder)

    room = CONTEXT - len(PROMPT) + 1
    expected = greedy(model, room)
    assert len(set(expected)) > room // 2
    assert list(map(int, toolchain.run(program, folder, room, *PROMPT).split())) == expected
    # Past the end of the cache, and of the vocabulary, it stops with an error.
    assert list(map(int, toolchain.run(program, folder, room + 1, *PROMPT, status=1).split())) == expected
    assert toolchain.run(program, folder, 1, 4096, status=1) == ""
