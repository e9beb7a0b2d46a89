"""Hugging Face's generate(), greedy and with beams, over a compiled forward.

python examples/generate.py [model]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name="distilbert/distilgpt2"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = tokenizer("The ferry left the harbour an hour late because", return_tensors="pt")

    def generate(beams):
        settings = {
            "do_sample": False,
            "max_new_tokens": 16,
            "pad_token_id": tokenizer.eos_token_id,
        }
        return model.generate(**prompt, **settings, num_beams=beams)

    expected = {beams: generate(beams) for beams in (1, 4)}
    model.forward = torch.compile(model.forward, backend="accel")
    for beams, want in expected.items():
        got = generate(beams)
        assert got.equal(want), "the tokens differ from eager's"
        print(f"num_beams={beams}, as in eager: {tokenizer.decode(got[0])!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
