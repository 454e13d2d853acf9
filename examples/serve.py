"""A small embedding service, which answers from its first second and speeds up as firesteel compiles on the side.

python examples/serve.py [--port 8000] [--quantize int8]
curl localhost:8000/embed --json '{"texts": ["Strike flint against steel."]}'
"""

import argparse
import threading
from typing import Annotated

import fastapi
import pydantic
import torch
import transformers
import uvicorn

import firesteel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TEXTS, MOST_CHARACTERS, MOST_TOKENS = 64, 8192, 256


class Request(pydantic.BaseModel):
    texts: list[Annotated[str, pydantic.Field(max_length=MOST_CHARACTERS)]] = pydantic.Field(
        min_length=1, max_length=MOST_TEXTS
    )


def make_app(name, quantize=None):
    tokenizer, tokenizing = transformers.AutoTokenizer.from_pretrained(name), threading.Lock()
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()

    @firesteel.compile(background=True, dynamic=True, quantize=quantize)
    def embed(input_ids, attention_mask):
        """The mean of each text's token vectors, at unit length."""
        mask = attention_mask.unsqueeze(-1)
        total = (model(input_ids, attention_mask).last_hidden_state * mask).sum(1)
        return torch.nn.functional.normalize(total / mask.sum(1), dim=-1)

    app = fastapi.FastAPI(title="Embeddings")

    @app.post("/embed")
    def answer(request: Request):  # not `async`, so each request gets a thread, and the calls share the cores
        with tokenizing:  # a tokenizer keeps its padding and truncation as state
            batch = tokenizer(request.texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        with torch.inference_mode():
            return {"embeddings": embed(batch["input_ids"], batch["attention_mask"]).tolist()}

    @app.get("/stats")
    def stats():
        return firesteel.stats()

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="multiply in integers, with weights of this type")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    uvicorn.run(make_app(options.model, options.quantize), host=options.host, port=options.port)


if __name__ == "__main__":
    main()
