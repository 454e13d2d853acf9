"""The example service, over HTTP on the loopback interface."""

import json
import runpy
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
import uvicorn

import firesteel

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "flint", "steel", "spark", "tinder"]


@pytest.fixture
def service(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    app = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))["make_app"](str(tmp_path))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def ask(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def test_the_service_answers_before_and_after_compiling(service):
    firesteel.reset()
    batches = [["flint steel", "spark"], ["tinder spark flint", "steel", "flint flint"], ["spark tinder"] * 4]
    embed = lambda texts: torch.tensor(ask(f"{service}/embed", {"texts": texts})["embeddings"])
    with firesteel.set_stance("force_eager"):
        expected = list(map(embed, batches))
    with ThreadPoolExecutor(3) as clients:
        torch.testing.assert_close(list(clients.map(embed, batches)), expected)
        firesteel.wait()
        with firesteel.set_stance("fail_on_recompile"):
            torch.testing.assert_close(list(clients.map(embed, batches * 2)), expected * 2)
    counts = ask(f"{service}/stats")
    assert counts["kernels"]
    assert counts["graphs_verified"] == counts["graphs"]
    with pytest.raises(urllib.error.HTTPError, match="422"):
        embed([])
