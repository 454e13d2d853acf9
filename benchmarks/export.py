"""Exports of real models: that they match eager without torch, their size, their start-up, and their speed.

python benchmarks/export.py models [NAME ...]   # export each, and run it in a process that cannot import torch
python benchmarks/export.py architectures       # how many of the tests' small architectures export
python benchmarks/export.py start               # MiniLM from process start to first result, against ONNX Runtime
python benchmarks/export.py steady [NAME ...]   # against `firesteel.compile(freeze=True)`, interleaved

`start` and `steady` reuse the exports in `--folder`, and make those that are missing.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from workloads import image, pretrained, tokens

import firesteel

CACHE_LENGTH = 256
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["firesteel"] = None
import importlib, numpy
folder, name, scratch, count = sys.argv[1:]
sys.path.insert(0, folder)
model = importlib.import_module(name)
for call in range(int(count)):
    numpy.save(f"{scratch}/output{call}.npy", model.run(**numpy.load(f"{scratch}/inputs{call}.npz"))[0])
"""
# Each prints its peak memory in KiB once it has the first result.
_FIRST_RESULT = """
import sys
sys.path.insert(0, sys.argv[1])
import {}
inputs = dict(input_ids=numpy.arange(1000, 1032)[None], attention_mask=numpy.ones((1, 32), numpy.int64))
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""
_SESSION = "onnxruntime.InferenceSession(sys.argv[1] + '/minilm.onnx').run(None, inputs)"
STARTS = {  # by what they import, in order
    "numpy": "",
    "minilm, numpy": "minilm.run(**inputs)",
    "numpy, minilm": "minilm.run(**inputs)",
    "onnxruntime, numpy": _SESSION,
    "numpy, onnxruntime": _SESSION,
}


class Subject(NamedTuple):
    model: Callable[..., Any]
    calls: list[dict[str, Tensor]]  # the first is the example
    fixed: Callable[[], dict[str, Any]] = dict  # the arguments that are no inputs
    options: dict[str, Any] = {}


def marked(inputs: dict[str, Tensor], *limits: int) -> dict[str, Tensor]:
    for tensor in inputs.values():
        for axis, limit in enumerate(limits):
            firesteel.mark_dynamic(tensor, axis, max=limit)
    return inputs


def encoder(name: str, batch: int, length: int) -> Subject:
    calls = [marked(tokens(batch, length), 64, 512), tokens(3, 77), tokens(1, 1)]
    calls[1]["attention_mask"][1, 50:] = 0
    return Subject(pretrained("AutoModel", name), calls)


def classifier(name: str) -> Subject:
    return Subject(pretrained("AutoModelForImageClassification", name), [marked(image(1), 64), image(3)])


def whisper() -> Subject:
    calls = [{"input_features": torch.randn(batch, 80, 3000)} for batch in (1, 2)]
    return Subject(pretrained("AutoModel", "openai/whisper-tiny").encoder, [marked(calls[0], 8), calls[1]])


def smollm2(**options: Any) -> Subject:
    """A prompt and then single tokens, through one static cache."""
    import transformers

    model = pretrained("AutoModelForCausalLM", name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    config = model.config

    def fixed() -> dict[str, Any]:
        cache = transformers.StaticCache(config, CACHE_LENGTH)
        cache.early_initialization(1, config.num_key_value_heads, config.head_dim, torch.float32, "cpu")
        return {"past_key_values": cache, "logits_to_keep": 1}

    text = "The quickest way to light a fire without matches is to strike steel against a piece of flint, and"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    calls = [{"input_ids": each.clone()} for each in ids.tensor_split([-4, -3, -2, -1], 1)]
    firesteel.mark_dynamic(calls[0]["input_ids"], 1, max=CACHE_LENGTH)
    return Subject(model, calls, fixed, options)


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "minilm": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2", 1, 32),
    "bert": lambda: encoder("google-bert/bert-base-uncased", 4, 128),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "whisper": whisper,
    "smollm2": smollm2,
    "smollm2_int8": lambda: smollm2(quantize="int8"),
    "smollm2_int4": lambda: smollm2(quantize="int4"),
}
LARGEST_ERROR = {None: 1e-4, "int8": 0.1, "int4": 0.5}  # relative RMS


def export(subject: Subject, folder: Path) -> None:
    firesteel.export(subject.model, folder, kwargs=subject.calls[0] | subject.fixed(), **subject.options)


def models(folder: Path, names: list[str]) -> bool:
    print(f"{'model':14} {'export s':>8} {'weights MB':>10} {'the rest MB':>11} {'error':>8}")
    passed = True
    for name in names or SUBJECTS:
        subject, start = SUBJECTS[name](), time.perf_counter()
        export(subject, folder / name)
        seconds, fixed = time.perf_counter() - start, subject.fixed()
        sizes = {each.name: each.stat().st_size / 1e6 for each in (folder / name).iterdir() if each.is_file()}
        with tempfile.TemporaryDirectory() as scratch:
            for at, inputs in enumerate(subject.calls):
                numpy.savez(f"{scratch}/inputs{at}.npz", **{key: each.numpy() for key, each in inputs.items()})
            command = [sys.executable, "-c", WITHOUT_TORCH, str(folder), name, scratch, str(len(subject.calls))]
            subprocess.run(command, check=True)
            actual = [torch.from_numpy(numpy.load(f"{scratch}/output{at}.npy")) for at in range(len(subject.calls))]
        expected = [subject.model(**inputs, **fixed)[0] for inputs in subject.calls]
        error = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(actual, expected))
        passed &= error <= LARGEST_ERROR[subject.options.get("quantize")]
        weights = sizes.pop("weights.safetensors")
        print(f"{name:14} {seconds:8.0f} {weights:10.1f} {sum(sizes.values()):11.2f} {error:8.1e}", flush=True)
    return passed


def architectures(folder: Path, names: list[str]) -> bool:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cases"))
    from architectures import KINDS, fresh_inputs, small_model

    refused = []
    for kind in names or KINDS:
        model = small_model(kind)
        inputs = fresh_inputs(model)
        for attempt in ("", " once it has been called"):
            try:
                firesteel.export(model, folder / "architecture", kwargs=inputs)
                print(f"{kind} exports{attempt}", flush=True)
                break
            except firesteel.ExportError as error:
                print(error)
                model(**inputs)
        else:
            refused.append(kind)
    print(f"{len(names or KINDS) - len(refused)} of {len(names or KINDS)} export. Refused: {refused}")
    return not refused


def start(folder: Path, names: list[str], rounds: int = 41) -> bool:
    if not (folder / "minilm").exists():
        export(SUBJECTS["minilm"](), folder / "minilm")
    if not (folder / "minilm.onnx").exists():
        _export_onnx(SUBJECTS["minilm"](), folder / "minilm.onnx")
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in STARTS}
    for _ in range(rounds + 1):  # the first round fills the page cache
        for name, code in STARTS.items():
            began = time.perf_counter()
            command = sys.executable, "-c", _FIRST_RESULT.format(name, code), folder
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                peak = int(child.stdout.readline())  # type: ignore[union-attr]
                samples[name].append((time.perf_counter() - began, peak / 1024))
    for name, pairs in samples.items():
        seconds, peak = map(statistics.median, zip(*pairs[1:]))
        print(f"import {name:18} {seconds * 1e3:6.0f} ms {peak:6.0f} MiB")
    return True


def _export_onnx(subject: Subject, path: Path) -> None:
    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = subject.model

        def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).to_tuple()

    inputs = subject.calls[1]
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    torch.onnx.export(
        Positional().eval(), (*inputs.values(),), path, input_names=[*inputs], dynamic_axes=axes, dynamo=False
    )


def steady(folder: Path, names: list[str], seconds: float = 12.0) -> bool:
    """Both have the same marked sizes. A block of calls outlasts the spinning of the other side's threads."""
    for name in names or ["minilm", "bert", "vit", "resnet50", "whisper"]:
        subject = SUBJECTS[name]()
        if not (folder / name).exists():
            export(subject, folder / name)
        spec = importlib.util.spec_from_file_location(name, folder / name / "__init__.py")
        assert spec and spec.loader
        spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
        loaded = package.load(threads=torch.get_num_threads(), instruction_set=os.environ.get("FIRESTEEL_CPU"))
        compiled = firesteel.compile(subject.model, freeze=True, verify="never", **subject.options)
        fixed = subject.fixed()
        inputs = subject.calls[-1 if fixed else 0]
        arrays = {key: each.numpy() for key, each in inputs.items()}
        sides = {"compile": lambda: compiled(**inputs, **fixed), "export": lambda: loaded.run(**arrays)}  # noqa: B023
        times: dict[str, list[float]] = {side: [] for side in sides}
        for run in sides.values():
            run(), run()
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for side, run in sides.items():
                if fixed:  # each block decodes from an empty cache
                    fixed["past_key_values"].reset(), loaded.state.reset()
                times[side].append(_block(run))
        ratio = statistics.median(ours / theirs for theirs, ours in zip(*times.values()))
        medians = {side: round(statistics.median(each) * 1e3, 2) for side, each in times.items()}
        print(f"{name:14} {json.dumps(medians)} ms; export / compile = {ratio:.3f}", flush=True)
    return True


def _block(run: Callable[[], object], settle: float = 0.03, seconds: float = 0.1) -> float:
    time.sleep(settle)
    run()
    samples: list[float] = []
    while sum(samples) < seconds:
        began = time.perf_counter()
        run()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def main() -> int:
    commands = {each.__name__: each for each in (models, architectures, start, steady)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("build/exports"))
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        return int(not commands[options.command](options.folder.resolve(), options.names))  # type: ignore[operator]


if __name__ == "__main__":
    sys.exit(main())
