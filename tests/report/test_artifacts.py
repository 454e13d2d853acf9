"""Each log artifact is off by default, and shows what it promises when it is named."""

import logging
import re

import pytest
import torch

import firesteel
from firesteel.report import logs

HISTORY = []


def activate(x):
    return x.sin() * 2


def program(x, weight):
    hidden = activate(x @ weight).reshape(x.shape[0] * 2, -1)
    HISTORY.append("visited")
    order = torch.mode(hidden.detach()).values
    print("halfway", end="")
    return hidden.sum() + order.exp().sum()


def run_program():
    firesteel.reset()
    fast = firesteel.compile(program)
    for rows, dtype in [(4, torch.float32), (6, torch.float32), (6, torch.float64)]:
        fast(torch.ones(rows, 3, dtype=dtype), torch.ones(3, 8, dtype=dtype, requires_grad=True)).backward()


class Listener(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = {}

    def emit(self, record):
        self.texts.setdefault(record.name.rpartition(".")[2], []).append(record.getMessage())


def listen(settings):
    listener = Listener()
    firesteel.set_logs(settings)
    logging.getLogger("firesteel").addHandler(listener)
    try:
        run_program()
    finally:
        logging.getLogger("firesteel").removeHandler(listener)
        firesteel.set_logs()
    return {name: "\n".join(texts) for name, texts in listener.texts.items()}


HERE = r"test_artifacts\.py:\d+"
EXPECTED = {
    "graph_breaks": [
        r"Graph break: .*print",
        r'test_artifacts.py", line \d+, in program\n +print\("halfway"',
        "Hint: ",
    ],
    "recompiles": [
        r"Recompiling program, because this guard failed: x\.shape == \(4, 3\)\n",
        r"x\.shape was \(4, 3\) and is now \(6, 3\)",
        r"x\.dtype was torch\.float32 and is now torch\.float64\n.*\n +hidden = activate",
    ],
    "recompiles_verbose": [r"Variant 1: x\.dtype is torch\.float32(.|\n)*Variant 0: "],
    "guards": [rf"x\.dtype is torch\.float32  # {HERE} in program", r"activate"],
    "verbose_guards": [r"x\.dtype is torch\.float32\n +File .*, in program\n +hidden = activate"],
    "graph": [r"kind +name +target +operands +line", rf"call_method +sin +sin +matmul +{HERE} in activate"],
    "graph_code": [rf"# {HERE} in activate\n +sin: float32\[4, 8\] = matmul\.sin\(\)"],
    "graph_sizes": [r"sin: +\(4, 8\)", r"sin: +\(s\d+, 8\) +now \(6, 8\)"],
    "bytecode": [r"The bytecode of program (.|\n)*LOAD_GLOBAL(.|\n)*def segment\("],
    "trace_source": [
        rf"{HERE} in program \(inline depth 0\): hidden = ",
        r"\(inline depth 1\): return x\.sin\(\) \* 2",
    ],
    "trace_call": [r"\n    return x\.sin\(\) \* 2\n {11}\^{7}\n", r"\n    return x\.sin\(\) \* 2\n {11}\^{11}\n"],
    "trace_bytecode": [rf"{HERE} in program: \d+ LOAD_GLOBAL .*activate", r"in activate: \d+ RETURN_VALUE"],
    "side_effects": [r"Replayed after the graph:\n.*(kept\d+).*'visited'(.|\n)*where \1 is HISTORY"],
    "sym_node": [r"mul\(.*2\) +-> 2\*s\d+"],
    "aot_graphs": [r"aten\.sin\(", r"def backward\w*\((.|\n)*aten\.mm"],
    "aot_joint_graph": [r"aten\.sin\((.|\n)*aten\.cos\("],
    "post_grad_graphs": [rf"aten\.sin\(.*{HERE} in activate"],
    "fusion": [r"exp.*sum"],
    "schedule": [r"aten\.mode", r"sin\("],
    "output_code": [r"def run\("],
    "kernel_code": [r"define .*void @"],
    "perf_hints": [rf"aten\.mode.* is left to ATen: .*{HERE} in program"],
    "cache": [r"stored: "],
}


@pytest.fixture(scope="module")
def shown():
    """On a cache that a silent run has warmed, since an artifact must show all the same."""
    assert listen("") == {}
    assert listen("+all").keys().isdisjoint(logs._artifacts)
    return listen(",".join(EXPECTED))


@pytest.mark.parametrize("artifact", EXPECTED)
def test_content(artifact, shown):
    for pattern in EXPECTED[artifact]:
        assert re.search(pattern, shown.get(artifact, "")), shown.get(artifact, "")[:3000]


def test_every_artifact_is_tested():
    tested_elsewhere = {"compile_times", "ddp_graphs", "cudagraphs", "quantization", "export"}
    listed = {name for name, each in logs._artifacts.items() if name in open(logs.__file__).read()}
    assert listed - tested_elsewhere == EXPECTED.keys()


def test_one_artifact_comes_alone_with_its_compile_ids(capsys):
    assert listen("guards").keys() == {"guards"}
    ids = dict.fromkeys(
        re.match(r"\[(\d+/\d+)\] INFO guards: ", line)[1] for line in capsys.readouterr().err.splitlines()
    )
    assert list(ids)[:3] == ["0/0", "1/0", "0/1"]
