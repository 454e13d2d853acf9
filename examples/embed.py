"""Compile a sentence embedder, search with it, and compare it with eager PyTorch.

python examples/embed.py [--quantize int8] ["a question"]
"""

import argparse
import statistics
import time
import zlib

import torch
import transformers

import firesteel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How do I start a fire without matches?"
SENTENCES = [
    "Strike flint against steel, and catch the spark in dry tinder.",
    "The night train to Vienna leaves from platform four.",
    "Knead the dough until it is smooth, then let it rise for an hour.",
    "A compiler fuses many small loops into one.",
    "Emperor penguins raise their chicks in the Antarctic winter.",
]


def load(name, texts):
    """The model, its inputs, and whether its weights are the trained ones."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        return model.eval(), dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt")), True
    except OSError as error:
        print(f"{name} could not be loaded: {str(error).splitlines()[0]}")
        print("Using the architecture of MiniLM with random weights, which gives timings but no search results.\n")
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    rows = [[1] + [1 + zlib.crc32(word.encode()) % 30000 for word in text.split()[:500]] for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return transformers.BertModel(config).eval(), {"input_ids": ids, "attention_mask": (ids > 0).long()}, False


def embed(model, inputs):
    """The mean of each sentence's token vectors, at unit length."""
    mask = inputs["attention_mask"].unsqueeze(-1)
    total = (model(**inputs).last_hidden_state * mask).sum(1)
    return torch.nn.functional.normalize(total / mask.sum(1), dim=-1)


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="multiply in integers, with weights of this type")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, inputs, trained = load(options.model, [options.question, *SENTENCES])
    expected = embed(model, inputs)

    fast = firesteel.compile(model, fullgraph=True, quantize=options.quantize)
    first_call = seconds(embed, fast, inputs)
    vectors = embed(fast, inputs)

    if trained:
        print(options.question)
        for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES), reverse=True):
            print(f"  {score:5.2f}  {sentence}")
        print()
    # In turns, so that a change in the machine's speed touches both alike.
    turns = [(seconds(embed, model, inputs), seconds(embed, fast, inputs)) for _ in range(40)]
    eager, compiled = map(statistics.median, zip(*turns))
    print(f"compile time         {first_call:.2f} s (the whole first call)")
    print(f"eager                {eager * 1e3:.2f} ms for {inputs['input_ids'].numel()} tokens")
    print(f"firesteel            {compiled * 1e3:.2f} ms")
    print(f"speed-up             {eager / compiled:.2f}x on {torch.get_num_threads()} threads")
    print(f"distance from eager  {(vectors - expected).abs().max():.1e} (the largest difference in any embedding)")


if __name__ == "__main__":
    main()
