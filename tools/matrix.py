"""Run the tests on one release of torch for each supported Python.

    python tools/matrix.py [--only 3.12,3.14] [-- PYTEST_ARGUMENTS]

The environments are made with micromamba, once, under ~/.cache/firesteel-matrix. They take about 16 GB.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "firesteel-matrix")


class Pairing(NamedTuple):
    python: str
    torch: str
    from_conda: bool  # conda-forge's small CPU build, which loads LLVM's OpenMP runtime where PyPI's loads GNU's
    pins: tuple[str, ...] = ()


PAIRINGS = [
    Pairing("3.11", "2.13.0", from_conda=False),
    Pairing("3.12", "2.13.0", from_conda=True),
    Pairing("3.13", "2.16.0", from_conda=False),
    Pairing("3.14", "2.11.0", from_conda=False, pins=("numpy<2.4",)),  # which its Triton's interpreter needs
]


def prepare(pairing: Pairing) -> Path:
    """The Python of an environment that holds all but firesteel itself."""
    folder = HOME / f"{pairing.python}-{pairing.torch}"
    python, stamp = folder / "bin" / "python", folder / "requirements.txt"
    if not python.exists():
        if not shutil.which("micromamba"):
            sys.exit("The test matrix needs micromamba on PATH, to install other versions of Python.")
        packages = [f"python={pairing.python}", "pip", *[f"pytorch={pairing.torch}=cpu_mkl*"] * pairing.from_conda]
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [f"torch=={pairing.torch}", *pairing.pins, *project["dependencies"], *extras["test"], *extras["examples"]]
    if not stamp.exists() or stamp.read_text().splitlines() != wanted:
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", help="versions of Python, separated by commas")
    parser.add_argument("pytest_arguments", nargs="*")
    options = parser.parse_args()
    known = [pairing.python for pairing in PAIRINGS]
    chosen = options.only.split(",") if options.only else known
    if unknown := set(chosen) - set(known):
        parser.error(f"no pairing for Python {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT / "src")}
    passed = {}
    for pairing in PAIRINGS:
        if pairing.python in chosen:
            name = f"Python {pairing.python}, torch {pairing.torch}"
            print(f"== {name}", flush=True)
            command = [prepare(pairing), "-m", "pytest", *options.pytest_arguments]
            passed[name] = subprocess.run(command, cwd=CHECKOUT, env=environment).returncode == 0
    for name, ok in passed.items():
        print(f"{name}: {'passed' if ok else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
