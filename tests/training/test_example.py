"""The fine-tuning example, on a model that needs no download."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


def losses(launcher, tmp_path, *options):
    command = [sys.executable, *launcher, EXAMPLE, "--model", tmp_path / "absent", "--steps", "10", *options]
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return [float(each) for each in re.findall(r"loss (\S+)", done.stdout)]


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [list, torchrun])
def test_losses_are_eagers(launcher, tmp_path):
    expected = losses(launcher(), tmp_path, "--eager")
    assert len(expected) == 2 and losses(launcher(), tmp_path) == pytest.approx(expected, abs=2e-4)
    assert any(Path(os.environ["FIRESTEEL_CACHE_DIR"]).rglob("*"))
