"""A real architecture compiles on a machine with no other program on it, and runs as native code."""

import os
import subprocess
import sys

# MiniLM's architecture. Its trained weights would change nothing here, and need the network.
PROGRAM = """
import collections, torch, transformers, firesteel

FREE = '''empty empty_like empty_strided new_empty new_empty_strided resize_ as_strided view _unsafe_view reshape
_reshape_alias expand permute transpose t select slice narrow squeeze unsqueeze alias detach'''.split()

def calls(model):
    with torch.profiler.profile() as profile:
        model(**inputs)
    is_aten = lambda event: event is not None and event.name.startswith("aten::")
    outermost = [event.name[6:] for event in profile.events() if is_aten(event) and not is_aten(event.cpu_parent)]
    return collections.Counter(name for name in outermost if name not in FREE)

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536, vocab_size=1000)
model = transformers.BertModel(config).eval()
inputs = {"input_ids": torch.randint(1000, (2, 16)), "attention_mask": torch.ones(2, 16, dtype=torch.long)}
inputs["attention_mask"][1, 11:] = 0
fast = firesteel.compile(model, fullgraph=True)
for _ in range(2):
    torch.testing.assert_close(fast(**inputs).to_tuple(), model(**inputs).to_tuple(), rtol=1e-4, atol=1e-4)
eager, compiled = calls(model), calls(fast)
print(eager.total(), compiled.total(), dict(compiled))
"""


def test_minilm_with_an_empty_path(tmp_path):
    kept = {name: value for name, value in os.environ.items() if name.startswith(("FIRESTEEL_", "PYTHONPATH", "OMP_"))}
    environment = {**kept, "PATH": "", "HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    eager, compiled, names = done.stdout.split(maxsplit=2)
    assert int(eager) > 60 and int(compiled) <= 15, names
