"""Whole segments, across real processes: a second process compiles nothing, and no edit finds stale code.

Each scenario is a module in which `<<old|new>>` marks an edit. Three processes run them all, on one cache: one
with the old text, one with the same text in another folder, and one with the new text.
"""

import json
import os
import re
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import firesteel
from firesteel.report import logs
from firesteel.runtime.artifact import Artifact

# What the log must say of the edit, and the module.
PORTABLE = {
    "constant": ("`program` has changed", "def program(x): return x * <<2|3>>"),
    "constant_type": ("`program` has changed", "def program(x): return x.long() * <<2|2.0>>"),
    "callee": ("`helper` has changed", "def helper(x): return x.<<sin|cos>>()\ndef program(x): return helper(x)"),
    "nested": ("`program` has changed", "def program(x): return sum(x * <<i|2>> for i in range(3))"),
    "global": ("SCALE", "SCALE = <<2|3>>\ndef program(x): return x * SCALE"),
    "default": ("__defaults__", "def program(x, scale=<<2|3>>): return x * scale"),
    "closure": ("guard failed", "def make(scale=<<2|3>>): return lambda x: x * scale"),
    "alias": ("has changed|guard failed", "act = torch.<<sin|cos>>\ndef program(x): return act(x)"),
    "shadowed_builtin": ("abs", "<<pass|abs = torch.neg>>\ndef program(x): return abs(x)"),
    "option": ("dynamic=None, not False", "OPTIONS = {<<|'dynamic': False>>}\ndef program(x): return x + 1"),
    "class_attribute": ("scale", "class Knobs: scale = <<2|3>>\ndef program(x): return x * Knobs.scale"),
    "base_class": (
        "has changed",
        """
        class A: scale = 2
        class B: scale = 3
        class Knobs(<<A|B>>): pass
        def program(x): return x * Knobs().scale
        """,
    ),
    "local_class": (
        "`forward` has changed",
        """
        def make():
            class Net(nn.Module):
                def forward(self, x): return x.<<sin|cos>>()
            return Net()
        """,
    ),
    "enum": (
        "guard failed|has changed",
        """
        Way = enum.Enum("Way", "UP DOWN")
        WAY = Way.<<UP|DOWN>>
        def program(x): return x + 1 if WAY is Way.UP else x - 1
        """,
    ),
    "sentinels": (
        "guard failed|has changed",
        "A = object()\nB = <<object()|A>>\ndef program(x): return x + 1 if A is B else x - 1",
    ),
    "layer": (
        "guard failed",
        "def make(): return nn.Sequential(nn.Linear(4, 3), nn.<<ReLU|Tanh>>()).requires_grad_(False)",
    ),
    "hook": (
        "_forward_hooks",
        """
        def make():
            model = nn.Tanh()
            <<pass|model.register_forward_hook(lambda module, args, output: output + 1)>>
            return model
        """,
    ),
    "after_a_break": (
        "`program` has changed",
        """
        def program(x):
            for turn, scale in enumerate([2, 3]):
                x = x * scale + turn
                print(end="")
            return x.<<sin|cos>>()
        """,
    ),
    "twin_bases": (
        "guard failed|has changed",
        """
        A, B = [type("Base", (), {}) for _ in range(2)]
        class Knobs(<<A|B>>): pass
        def program(x): return x + 1 if issubclass(Knobs, A) else x - 1
        """,
    ),
    "vmap": ("SCALE", "SCALE = <<2|3>>\ndef program(x): return torch.vmap(lambda row: row * SCALE)(x)"),
    "mkldnn": (
        "get_mkldnn_enabled",
        """
        def settings(): return torch.backends.mkldnn.flags(enabled=<<True|False>>, allow_tf32=None)
        WEIGHT = torch.ones(4, 2, 2, 2, 2).to(memory_format=torch.channels_last_3d)
        def program(x): return torch.conv3d(x.repeat(3, 2, 4, 4, 1), WEIGHT)
        """,
    ),
    "attention_backend": (
        "get_flash_sdp_enabled",
        """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        def settings(): return sdpa_kernel(<<[SDPBackend.FLASH_ATTENTION] + |>>[SDPBackend.MATH])
        def program(x):
            q = x.repeat(1, 3, 2, 1).transpose(1, 2)
            return nn.functional.scaled_dot_product_attention(q, q, q)
        """,
    ),
    "composite_operator": (
        "has changed",
        """
        library = torch.library.Library("mine", "DEF")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * <<2|3>>, "CompositeImplicitAutograd")
        def program(x): return torch.ops.mine.scale(x).sin()
        """,
    ),
    "subclass": (
        "has changed",
        """
        class Scaled(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                result = super().__torch_function__(func, types, args, kwargs)
                return result * <<2|3>> if func is torch.sin else result
        BIAS = torch.ones(4).as_subclass(Scaled)
        def program(x): return nn.functional.relu(torch.sin(x + BIAS)) / BIAS.shape[0]
        """,
    ),
    "y_wrapper_subclass": (  # late, since eager imports sympy for it
        "has changed",
        """
        class Boxed(torch.Tensor):
            def __new__(cls, inner): return torch.Tensor._make_wrapper_subclass(cls, inner.shape)
            def __init__(self, inner): self.held = inner
            @classmethod
            def __torch_dispatch__(cls, func, types, args, kwargs):
                result = func(*[getattr(each, "held", each) for each in args])
                return result * <<2|3>> if func is torch.ops.aten.sin.default else Boxed(result)
        BIAS = Boxed(torch.ones(4))
        def program(x): return (x + BIAS).sin()
        """,
    ),
    "function_mode": (
        "has changed",
        """
        class Scaling(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {})) * <<2|3>>
        settings = Scaling
        def program(x):
            with Scaling(): return x.sin()
        """,
    ),
    "training": ("`program` has changed", "TRAINS = True\ndef program(x): return x.<<sin|cos>>() * x"),
}
# Guards cannot see these edits, or need not.
OTHERS = {
    "weights": """
        def make():
            model = nn.Linear(4, 3).requires_grad_(False)
            model.weight.fill_(<<0.123456|2>>)
            return model
        """,
    "x_symbolic_training": """
        TRAINS, SIZES, OPTIONS = True, [4, 5], {"dynamic": True}
        def program(x):
            y = x[: len(x) // 2].softmax(0) * x[x > 0].sum()
            print(end="")
            return y * len(x) ** 0.5
        """,
    "frozen": """
        OPTIONS = {"freeze": True}
        def make():
            model = nn.Linear(4, 3).requires_grad_(False)
            model.weight.fill_(0.123456)[-1, -1] = <<1|2>>
            return model
        """,
    "frozen_and_folded": """
        OPTIONS, SIZES = {"freeze": True}, [4096]
        def make():
            layers = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ConvTranspose2d(16, 8, 2), nn.Linear(15, 32)
            layers[1].running_var.uniform_(1, 2)
            return nn.Sequential(nn.Unflatten(0, (1, 16, 16, 16)), *layers).eval().requires_grad_(False)
        TOLERANCE = 1e-4
        """,
    "frozen_and_quantized": """
        OPTIONS, SIZES, TOLERANCE = {"quantize": "int8"}, [1024, 256], 0.05
        def make():
            layers = nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 256)
            return nn.Sequential(nn.Unflatten(0, (-1, 256)), *layers).requires_grad_(False)
        """,
    "frozen_by_torch_ao": """
        OPTIONS, SIZES = {"freeze": True}, [80]
        def make():
            model = nn.Sequential(nn.Unflatten(0, (2, 40)), nn.Linear(40, 9))
            model[1].bias.data.fill_(0.123456)[0] = <<1|2>>
            return torch.ao.quantization.quantize_dynamic(model)
        """,
    "x_sizes": "SIZES = <<[4, 5]|[9, 6, 7]>>\ndef program(x): return x.sin()",
    "x_sizes_remembered": """
        SIZES = <<[4, 5]|[9, 6, 7]>>
        OFFSET = torch.ones((), dtype=torch.<<float32|float64>>)
        def program(x): return x.sin() + OFFSET
        """,
    "z_set_order": "def program(x): return torch.stack([x * len(name) for name in set(['a', 'bb', 'ccc', 'dddd'])])",
    "zz_backward": """
        TRAINS = True
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return x * 2
            @staticmethod
            def backward(context, gradient): return gradient * <<2|3>>
        def program(x): return Twice.apply(x).sin()
        """,
    "zz_pass": """
        OPTIONS = {"passes": [lambda module: module]}
        def program(x): return x.sin() * 5
        """,
}
FROZEN = [name for name in OTHERS if name.startswith("frozen")]
SOURCES = {name: source for name, (_, source) in PORTABLE.items()} | OTHERS


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def run(version, hash_seed):
        folder = tmp_path_factory.mktemp("program")
        for name, source in SOURCES.items():
            text = re.sub(r"<<(.*?)\|(.*?)>>", lambda edit: edit[version], textwrap.dedent(source))
            (folder / f"s_{name}.py").write_text(f"import enum, torch\nfrom torch import nn\n{text}\n")
        command = [sys.executable, Path(__file__).with_name("run_scenarios.py"), folder]
        env = os.environ | {"FIRESTEEL_CACHE_DIR": str(cache), "PYTHONHASHSEED": str(hash_seed)}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {name.removeprefix("s_"): seen for name, seen in json.loads(done.stdout).items()}

    return {"cold": run(1, 1), "warm": run(1, 2), "edited": run(2, 3)}


@pytest.mark.parametrize("name", SOURCES)
def test_every_run_is_right(runs, name):
    assert runs["cold"][name]["events"]["graphs"] >= 1
    assert [runs[run][name]["right"] for run in ("cold", "warm", "edited")] == [True] * 3


@pytest.mark.parametrize("name", [*PORTABLE, *FROZEN, "weights", "x_sizes", "x_symbolic_training"])
def test_a_second_process_neither_traces_nor_imports_a_compiler(runs, name):
    warm = runs["warm"][name]
    assert "segments" not in warm["events"], warm["log"]
    assert warm["events"]["cache_hits"] >= 1
    assert warm["imported"] == []


@pytest.mark.parametrize("name", PORTABLE)
def test_an_edit_is_a_miss_and_the_log_says_which(runs, name):
    edited = runs["edited"][name]
    assert edited["events"]["graphs"] >= 1
    assert re.search(f"miss: .*({PORTABLE[name][0]})", edited["log"]), edited["log"]


def test_weights_are_inputs_and_are_never_stored(runs):
    assert "segments" not in runs["edited"]["weights"]["events"]
    for name in ("weights", "frozen"):
        stored = bytes.fromhex(runs["cold"][name]["stored"])
        assert b"def run" in stored and struct.pack("f", 0.123456) not in stored


def test_a_graph_that_was_frozen_with_other_weights_is_a_miss(runs):
    assert runs["edited"]["frozen"]["events"]["graphs"] == 1
    assert "frozen with other weights" in runs["edited"]["frozen"]["log"]


def test_sizes_that_turned_out_dynamic_are_remembered(runs):
    assert "segments" not in runs["edited"]["x_sizes"]["events"]
    assert runs["edited"]["x_sizes_remembered"]["events"]["graphs"] == 1


@pytest.mark.parametrize("name", ["zz_pass"])
def test_what_is_not_portable_still_reuses_its_kernels(runs, name):
    events = runs["warm"][name]["events"]
    assert events["graphs"] == 1
    assert events["kernels_from_cache"] >= 1
    assert "functions_compiled" not in events


def test_an_entry_that_does_not_load_is_a_miss(monkeypatch):
    def program(x):
        return x.sin() + 1

    def load_fails_once(artifact, overrides):
        monkeypatch.undo()
        raise OSError("undefined symbol")

    x = torch.arange(3.0)
    firesteel.compile(program)(x)
    firesteel.reset()
    monkeypatch.setattr(Artifact, "load", load_fails_once)
    with logs.captured("cache") as said:
        torch.testing.assert_close(firesteel.compile(program)(x), program(x))
    assert any("does not load" in text and "undefined symbol" in text for text in said)
    assert firesteel.stats()["graphs"] == 1
