"""A language model with top-k sampling, compiled with accel and held against eager.

python examples/next_token.py ["a prompt" ...]
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import accel_backend

PROMPTS = [
    "The ferry left the harbour an hour late because of the",
    "To make the soup, soften two onions in a little",
    "A compiler turns a program into instructions for the",
    "She had played the cello for twenty",
    "Most of the fresh water on Earth is locked up in",
    "The match went to extra time after the visitors scored in the last",
    "The doctor told him to rest the knee and come back in two",
    "The cheapest way to travel from Lisbon to Madrid is by",
]


class Pretrained(nn.Module):
    def __init__(self, name):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def encode(self, prompts):
        batch = self.tokenizer(prompts, padding=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    def decode(self, token):
        return self.tokenizer.decode(token)

    def forward(self, ids, mask):
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        result = self.lm(
            ids, attention_mask=mask, position_ids=positions, use_cache=False, logits_to_keep=1
        )
        return result.logits[:, -1]


class BuiltIn(nn.Module):
    """One untrained transformer layer over bytes."""

    def __init__(self, width=256):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.attention = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def encode(self, prompts):
        texts = [prompt.encode() for prompt in prompts]
        ids = torch.tensor([list(text.rjust(max(map(len, texts)), b"\0")) for text in texts])
        return ids, ids > 0

    def decode(self, token):
        return chr(token)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        queries, keys, values = self.attention(self.norm(x))[:, None].chunk(3, -1)
        x = x + F.scaled_dot_product_attention(queries, keys, values, mask[:, None, None] > 0)[:, 0]
        x = x + self.mlp(self.norm(x))
        return self.head(self.norm(x[:, -1]))


def load(name):
    try:
        return Pretrained(name)
    except (ImportError, OSError) as error:
        reason = str(error).partition("\n")[0]
        print(f"Cannot load {name}: {reason}")
        print("Running a small built-in model instead. It is untrained, so its tokens are noise.\n")
        return BuiltIn()


def seconds(function, *inputs):
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    args = parser.parse_args(argv)
    if not all(args.prompts):
        parser.error("a prompt is empty")
    torch.manual_seed(0)
    model = load(args.model).eval()

    def sample(ids, mask, noise, temperature=0.7):
        logits, tokens = (model(ids, mask) / temperature).topk(noise.shape[-1])
        # Dividing by exponential noise and taking the largest draws from the distribution.
        return tokens.gather(-1, (logits.softmax(-1) / noise).argmax(-1, keepdim=True))[:, 0]

    inputs = (*model.encode(args.prompts), torch.empty(len(args.prompts), 50).exponential_())
    compiled = torch.compile(sample, backend="accel", options={"strict": True})
    first_call = seconds(compiled, *inputs)
    got, want = compiled(*inputs).tolist(), sample(*inputs).tolist()

    print(f"{'accel':16}{'eager':16}prompt")
    for ours, theirs, prompt in zip(got, want, args.prompts):
        print(f"{model.decode(ours)!a:16}{model.decode(theirs)!a:16}{prompt}")
    print(f"\n{accel_backend.explain(sample, *inputs)}\n")
    rounds = [(seconds(compiled, *inputs), seconds(sample, *inputs)) for _ in range(9)]
    ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds))
    print(f"accel {ours:.1f} ms, eager {theirs:.1f} ms: {theirs / ours:.2f}x")
    print(f"The first call, which compiles, took {first_call:.1f} s.")
    if got != want:
        raise SystemExit("The tokens differ from eager's.")
    print("The tokens are eager's.")


if __name__ == "__main__":
    main()
