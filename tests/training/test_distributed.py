"""With two ranks, parameters after several steps are those of eager DDP and eager FSDP2."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_two_ranks(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    done = subprocess.run([sys.executable, script, tmp_path / "meeting"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    counts = dict(map(json.loads, done.stdout.splitlines()))
    assert len(counts) == script.read_text().count("\n@scenario\n")
    for name, stats in counts.items():
        assert stats.get("graphs", 0) + stats.get("cache_hits", 0) > 0, name
        assert not {"graphs_run_as_captured", "faults", "reruns"} & set(stats), (name, stats)
