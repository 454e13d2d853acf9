"""Run the real Windows builds of Python and torch under Wine, on this checkout.

    python tools/wine.py [PYTHON_ARGUMENTS]

It needs Wine and MinGW (Debian: wine, wine64, gcc-mingw-w64-x86-64-win32) and micromamba. The rest is set up once,
under ~/.cache/firesteel-wine.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
HOME = CACHES / "firesteel-wine"
PYTHON, TORCH = "3.12", "torch==2.13.0"
MINGW = "x86_64-w64-mingw32-gcc"
# Only the low byte of a status reaches Unix, and that of a call to a function which Wine lacks is 0.
FAIL_ON_ANY_STATUS = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]) != 0)"


def windows_path(path: str | Path) -> str:
    return "Z:" + os.path.abspath(path).replace("/", "\\")


def environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG_CACHE"))}
    return {
        "WINEDEBUG": "-all",
        "OMP_NUM_THREADS": "2",
        **inherited,
        "WINEPREFIX": str(HOME / "prefix"),
        # Microsoft's own C and C++ runtimes, which come with Python, and no offer to install .NET or a browser.
        "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml=",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP cannot make sense of Wine's topology
        "PYTHONPATH": windows_path(CHECKOUT / "src"),
        "PYTHONUNBUFFERED": "1",
        "HF_HOME": windows_path(os.environ.get("HF_HOME", CACHES / "huggingface")),
    }


def wine(*command: str | Path) -> int:
    """All three streams are pipes, since Python cannot start on Wine's handles of other files."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], env=environment(), **pipes) as process:
        process.stdin.close()
        while chunk := process.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return process.returncode


def conda_create(folder: Path, *arguments: str) -> None:
    subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *arguments], check=True)


def add_random_library(folder: Path) -> None:
    """Extensions in Rust, such as safetensors, import a function that Wine 8 has only under its older name."""
    (exports := HOME / "random.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    subprocess.run([MINGW, "-shared", "-o", folder / "bcryptprimitives.dll", exports], check=True)


def prepare() -> Path:
    """Give the Python of an environment that holds all but firesteel itself."""
    if missing := [name for name in ("wine", MINGW, "micromamba") if not shutil.which(name)]:
        sys.exit(f"Running Windows' Python needs {' and '.join(missing)} on PATH.")
    folder, uv, stamp = HOME / "python", HOME / "uv" / "bin" / "uv", HOME / "requirements.txt"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = [TORCH, *project["dependencies"], *project["optional-dependencies"]["test"]]
    if not stamp.exists() or stamp.read_text().splitlines() != wanted:
        conda_create(folder, "--platform", "win-64", f"python={PYTHON}")
        (folder / "DLLs" / "_wmi.pyd").unlink()  # Wine lacks what it needs, and `platform` does without it
        add_random_library(folder)
        conda_create(uv.parents[1], "uv")  # pip would judge the markers of dependencies by this system
        target = "--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON, "--only-binary", ":all:"
        place = "--python", sys.executable, "--target", folder / "Lib" / "site-packages"
        subprocess.run([uv, "pip", "install", "--quiet", *target, *place, *wanted], check=True)
        if wine("winecfg", "-v", "win10"):
            sys.exit("Wine could not be set up.")
        stamp.write_text("\n".join(wanted))
    return folder / "python.exe"


if __name__ == "__main__":
    sys.exit(wine(prepare(), "-c", FAIL_ON_ANY_STATUS, *sys.argv[1:]))
