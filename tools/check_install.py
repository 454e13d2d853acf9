"""Install firesteel from its wheel and from a git URL, and run each copy away from the checkout.

Each goes into a new environment that holds only the declared dependencies, and runs with an empty PATH.
The git URL gives what is committed.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
PROGRAM = """
import importlib.metadata, pathlib, sys, torch, firesteel

package = pathlib.Path(firesteel.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))
fast, x = firesteel.compile(model, fullgraph=True), torch.randn(16, 64)
with torch.no_grad():
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
    with torch.profiler.profile() as profile:
        fast(x)
assert "aten::gelu" not in {event.name for event in profile.events()}, "it ran eagerly"
with torch.no_grad():
    assert "<h1>" in firesteel.explain(model)(x).html()
assert importlib.metadata.entry_points(group="torch_dynamo_backends")["firesteel"].load()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(Path(scratch, "env"), with_pip=True)
        python = Path(scratch, "env", "bin", "python")

        def pip(*arguments: str | Path) -> None:
            subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)

        pip("wheel", "--no-deps", "--wheel-dir", scratch, CHECKOUT)
        (wheel,) = Path(scratch).glob("firesteel-*-py3-none-any.whl")
        for source in (str(wheel), f"git+{CHECKOUT.as_uri()}"):
            pip("install", "--no-compile", f"torch=={version('torch').partition('+')[0]}", source)
            environment = {"PATH": "", "HOME": scratch, "FIRESTEEL_STRICT": "1"}
            if subprocess.run([python, "-I", "-c", PROGRAM], cwd=scratch, env=environment).returncode:
                sys.exit(f"{source}: FAILED")
            subprocess.run([python.with_name("firesteel"), "cache", "info"], cwd=scratch, env=environment, check=True)
            print(f"{os.path.basename(source) if source == str(wheel) else source}: installs, compiles and runs")
            pip("uninstall", "--yes", "firesteel")


if __name__ == "__main__":
    main()
