"""A script that runs an export as its users will: in a process of its own, with NumPy alone.

`python trial_runner.py EXPORT FOLDER` reads `inputs-TRIAL.npz` for each trial, and writes `VARIANT-TRIAL.npz`.
It prints the number of each variant that this processor can run.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np


def main(export: Path, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location("export", export / "__init__.py")
    assert spec and spec.loader
    spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
    for number, variant in enumerate(package.manifest["variants"]):
        try:
            model = package.load(threads=2, instruction_set=variant["instruction_set"])
        except package.UnsupportedProcessorError:
            continue
        for trial, calls in enumerate(json.loads((folder / "calls.json").read_text())):
            inputs = np.load(folder / f"inputs-{trial}.npz")
            model.state.reset()
            for _ in range(calls):
                outputs = model.run(*(inputs[f"arr_{at}"] for at in range(len(inputs))))
            np.savez(folder / f"{number}-{trial}.npz", *outputs, *model.state.tensors().values())
        print(number, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
