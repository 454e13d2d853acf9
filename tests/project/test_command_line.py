"""The command `firesteel`, and scripts written for torch.compile. A process costs seconds, so each checks much."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from firesteel import cache, cli


def firesteel(*arguments, cwd, **environment):
    command = [sys.executable, "-m", "firesteel", *arguments]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


def test_an_unchanged_script_explains_itself_and_keeps_its_arguments_and_exit_code(tmp_path):
    write(tmp_path / "job" / "neighbour.py", "GAIN = 2")
    write(
        tmp_path / "job" / "script.py",
        """
        import os, sys, torch, neighbour

        @torch.compile(mode="reduce-overhead")
        def step(x):
            y = x.sin() * neighbour.GAIN
            print("inside")
            return y + 1

        os.chdir("job")
        for dtype in (torch.float32, torch.float64):
            assert step(torch.zeros(3, dtype=dtype)).tolist() == [1, 1, 1]
        print(__name__, sys.argv, "torch._inductor" in sys.modules)
        sys.exit(7)
        """,
    )
    arguments = ["job/script.py", "--report", "<script>alert(1)</script>", "-h"]
    done = firesteel("run", "--report", "out.html", *arguments, cwd=tmp_path, FIRESTEEL_LOGS="graph_breaks,recompiles")
    assert (done.returncode, done.stdout) == (7, f"inside\ninside\n__main__ {arguments} False\n"), done.stderr
    assert re.search(r'script\.py", line 7, in step\n.*graph_breaks: +print\("inside"\)', done.stderr)
    assert "x.dtype was torch.float32 and is now torch.float64" in done.stderr
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "y = x.sin() * neighbour.GAIN" in page


def test_a_module_gets_all_of_torchs_surface_and_its_own_traceback(tmp_path):
    write(
        tmp_path / "job.py",
        """
        import pickle, torch, firesteel

        class Probe(torch.nn.Module):
            def forward(self, x):
                return x + torch.compiler.is_compiling()

        x, in_place = torch.zeros(()), Probe()
        in_place.compile(backend="aot_eager", fullgraph=True)
        wrapped = torch.compiler.compile(Probe(), backend="eager", dynamic=False)
        outer = torch.compile(lambda x: in_place(x) + wrapped(x), backend="eager", fullgraph=True)
        assert (in_place(x), wrapped(x), outer(x)) == (1, 1, 2) and firesteel.stats()["graphs"] == 3
        assert wrapped._orig_mod(x) == 0 and pickle.loads(pickle.dumps(in_place))(x) == 0
        with torch.compiler.set_stance("force_eager"):
            assert (in_place(x), wrapped(x)) == (0, 0)
        torch.compiler.reset()
        assert not firesteel.stats() and in_place(x) == 1 and firesteel.stats()["segments"] == 1
        raise KeyError("the end")
        """,
    )
    done = firesteel("run", "-m", "job", cwd=tmp_path, FIRESTEEL_NO_CACHE="1")
    assert done.returncode == 1 and done.stderr.endswith("KeyError: 'the end'\n"), done.stderr
    assert re.findall(r'File "(.*)"', done.stderr) == [str(tmp_path / "job.py")]


@pytest.mark.slow
def test_spawned_workers_registered_back_ends_and_torchs_own_uses(tmp_path):
    write(
        tmp_path / "script.py",
        """
        import torch, firesteel

        @torch.compile(backend="eager")
        def step(x):
            return x + 1

        def work(rank):
            assert step(torch.ones(())) == 2 and firesteel.stats()["segments"] == 1

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=1)
            assert torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.zeros(1),)) == 0
            assert not firesteel.stats()

            @torch._dynamo.register_backend
            def mine(module, inputs):
                print("mine")
                return module

            assert torch.compile(lambda x: -x, backend="mine")(torch.ones(())) == -1 and firesteel.stats()["graphs"]
            torch._dynamo.config.recompile_limit = 1
            limited = torch.compile(lambda x: -x, backend="eager")
            assert [limited(torch.ones((), dtype=dtype)) for dtype in (torch.int32, torch.int64)] == [-1, -1]
            torch.compile(step, backend="other")
        """,
    )
    done = firesteel("run", "script.py", cwd=tmp_path)
    assert done.stdout == "mine\n" and "Unknown backend 'other'. The valid ones are 'firesteel'" in done.stderr
    assert "recompile_limit=1" in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "required: COMMAND"),
        (["run"], "required: program"),
        (["run", "missing.py"], "cannot open 'missing.py'"),
        (["cache", "empty"], "invalid choice"),
    ],
)
def test_a_wrong_command_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit) as caught:
        cli.main(arguments)
    assert caught.value.code == 2 and message in capsys.readouterr().err


def test_cache_info_and_clear(compile_cache, capsys):
    cache.put("test", "key", os.urandom(5000))
    assert cli.main(["cache", "info"]) == 0
    assert re.search(
        rf"{re.escape(compile_cache)}\n.* on\n.* 1 \(1 test\)\n.* 5\.\d+ KiB of at most 2 GiB", capsys.readouterr().out
    )
    assert cli.main(["cache", "clear"]) == 0
    assert "Removed 1 entries" in capsys.readouterr().out and cache.get("test", "key") is None


def test_replay_with_nothing_to_run(tmp_path):
    assert cli.main(["replay"]) == cli.main(["replay", str(tmp_path)]) == 2


def test_doctor(capsys, monkeypatch):
    assert cli.main(["doctor"]) == 0
    text = capsys.readouterr().out
    for row in (
        "firesteel +0",
        r"torch +2\.",
        "CPU .*vector registers",
        "CPU features",
        r"threads +\d",
        "cache folder",
    ):
        assert re.search(f"^{row}", text, re.MULTILINE)
    assert text.count("\nok ") == 2

    monkeypatch.delenv("FIRESTEEL_STRICT")
    monkeypatch.setattr("firesteel.pipeline.compile_graph", lambda *_: 1 / 0)
    assert cli.main(["doctor"]) == 1 and "FAILED" in capsys.readouterr().out
