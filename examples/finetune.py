"""Fine-tune a small pretrained model to tell whether two sentences agree, with the whole step compiled.

python examples/finetune.py [--steps N] [--eager]
torchrun --standalone --nproc-per-node 2 examples/finetune.py
"""

import argparse
import os
import random
import statistics
import time
import zlib

import torch
import torch.distributed as dist
import transformers

import firesteel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 24
THINGS = "soup tea room engine bath stone road oven kettle cellar".split()
MEANINGS = [["hot", "warm", "boiling", "scorching"], ["cold", "chilly", "icy", "freezing"]]


def examples(count, chance):
    """Pairs of sentences, and whether each pair says the same."""
    for _ in range(count):
        thing, first, second = chance.choice(THINGS), chance.randrange(2), chance.randrange(2)
        claims = [f"The {thing} is {chance.choice(MEANINGS[each])}." for each in (first, second)]
        yield " ".join(claims), int(first == second)


def load(name):
    """The model, and a function from texts to its inputs."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        return model, lambda texts: tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt")
    except OSError as error:
        print(f"{name} could not be loaded: {str(error).splitlines()[0]}\nUsing a tiny BERT with random weights.")
    config = transformers.BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=96, vocab_size=1000)

    def encode(texts):
        return {"input_ids": torch.tensor([[zlib.crc32(word.encode()) % 1000 for word in t.split()] for t in texts])}

    return transformers.BertForSequenceClassification(config), encode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=16, help="pairs in a step, on each rank")
    parser.add_argument("--eager", action="store_true", help="do not compile; the losses are the same")
    options = parser.parse_args()
    if options.steps < 1 or options.batch < 1:
        parser.error("--steps and --batch must be positive")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rank = int(os.environ.get("RANK", 0))
    report = print if rank == 0 else lambda text: None

    torch.manual_seed(0)
    model, encode = load(options.model)
    network = model.train()
    if dist.is_available() and dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        network = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)

    def batch(count, chance):
        texts, labels = zip(*examples(count, chance))
        return {**encode(list(texts)), "labels": torch.tensor(labels)}

    @firesteel.compile(disable=options.eager)  # the one line
    def step(inputs):
        loss = network(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    chance, seconds = random.Random(rank), []
    for number in range(1, options.steps + 1):
        inputs, start = batch(options.batch, chance), time.perf_counter()
        loss = step(inputs)
        seconds.append(time.perf_counter() - start)
        schedule.step()
        if number == 1 or number % 10 == 0:
            report(f"step {number:4}  loss {loss:.4f}")

    with torch.no_grad():
        inputs = batch(200, random.Random("test"))
        right = model.eval()(**inputs).logits.argmax(1) == inputs["labels"]
    report(f"accuracy    {right.float().mean():.0%} on 200 further pairs")
    report(f"first step  {seconds[0]:.2f} s")
    report(f"a step      {statistics.median(seconds) * 1e3:.1f} ms in the median")
    if network is not model:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
