"""Export a language model with a static cache, for decode.c to run with no Python.

python examples/decode/export_decoder.py build/decoder [--quantize int4] ["a question"]
cc examples/decode/decode.c -Ibuild/decoder -Lbuild/decoder -ldecoder -Wl,-rpath,"$PWD/build/decoder" -o build/decode
build/decode build/decoder 20 THE TOKENS THAT THE FIRST COMMAND PRINTS
"""

import argparse

import torch
import transformers

import firesteel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """Takes the next tokens of a text, and gives the logits of the one after. The cache becomes the export's state."""

    def __init__(self, model, context):
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, max_cache_len=context)

    def forward(self, tokens):
        return {"logits": self.model(tokens, cache=self.cache, logits_to_keep=1).logits[0, 0]}


def export(model, folder, context=512, **options):
    decoder, tokens = Decoder(model, context), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        decoder(tokens)  # the cache makes its tensors in the first call
        decoder.cache.reset()
    firesteel.mark_dynamic(tokens, 1, min=1, max=context)
    return firesteel.export(decoder, folder, (tokens,), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="decode.c expects it to be named decoder")
    parser.add_argument("question", nargs="?", default="How do I start a fire without matches?")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="multiply in integers, with weights of this type")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    print(export(model, options.folder, quantize=options.quantize))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    messages = [{"role": "user", "content": options.question}]
    print("The question's tokens:", *tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


if __name__ == "__main__":
    main()
