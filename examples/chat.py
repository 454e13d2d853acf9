"""Chat with a small compiled language model. An empty line or Ctrl-D ends the conversation.

python examples/chat.py [--eager | --quantize int8] ["a single question"]
"""

import argparse
import sys
import time

import torch
import transformers

import firesteel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TimedStreamer(transformers.TextStreamer):
    """Prints the reply as it is made, and notes when each of its tokens arrived."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []  # the prompt's comes first

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self):
        prompt, first, *later = self.times
        rate = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
        return f"[{1 + len(later)} tokens: the first after {first - prompt:.2f} s{rate}]"


def encode(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")


def questions():
    try:
        while question := input("> ").strip():
            yield question
    except (EOFError, KeyboardInterrupt):
        print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", help="answer this and stop")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=200, help="the longest reply")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--eager", action="store_true", help="do not compile, for comparison")
    how.add_argument("--quantize", choices=["int8", "int4"], help="multiply in integers, with weights of this type")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    except OSError as error:
        sys.exit(f"{options.model} could not be loaded: {str(error).splitlines()[0]}")

    if not options.eager:
        model = firesteel.compile(model, dynamic=True, quantize=options.quantize)
        print("Compiling... ", end="", flush=True)
        start = time.perf_counter()
        greeting = encode(tokenizer, [{"role": "user", "content": "Hello"}])
        model.generate(**greeting, min_new_tokens=4, max_new_tokens=4, do_sample=False)
        print(f"{time.perf_counter() - start:.1f} s")

    messages = []
    for question in [options.question] if options.question else questions():
        messages.append({"role": "user", "content": question})
        inputs, streamer = encode(tokenizer, messages), TimedStreamer(tokenizer)
        tokens = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, streamer=streamer)
        reply = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        print(streamer.summary())


if __name__ == "__main__":
    main()
