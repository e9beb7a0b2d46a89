"""Text generation: a serving loop of one compiled step, or Hugging Face's own generate().

python examples/generate.py [--top-p 0.9] [--fuse-random] [--beams 4] ["a prompt" ...]
"""

import argparse
import inspect
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

PROMPTS = ["The ferry left the harbour an hour late because", "To make the soup, first"]


def sample(logits, temperature, top_p):
    """Written with a sort, as servers write it. accel finds the threshold without one."""
    logits = logits / temperature
    ordered, order = logits.sort(stable=True)
    dropped = ordered.softmax(-1).cumsum(-1) <= 1 - top_p
    dropped[:, -1:] = False
    logits = logits.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)
    return torch.multinomial(logits.softmax(-1), 1)


def step(model, cache, ids, positions, keyword, mask, temperature, top_p):
    """From tokens to the next ones. Compiled, it writes only their places in the cache."""
    state = {"attention_mask": mask, "position_ids": positions, keyword: cache}
    result = model(ids, **state, logits_to_keep=1)
    return sample(result.logits[:, -1], temperature, top_p)


def serve(decode, model, batch, args):
    """The new tokens, and the median seconds for each. The prompt goes through in eager."""
    torch.manual_seed(args.seed)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, args.tokens), value=1)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    cache, start = StaticCache(model.config, mask.shape[1]), batch["input_ids"].shape[1]
    is_renamed = "cache" in inspect.signature(model.forward).parameters  # in later transformers
    settings = "cache" if is_renamed else "past_key_values", mask, args.temperature, args.top_p
    tokens = [step(model, cache, batch["input_ids"], positions[:, :start], *settings)]
    seconds = []
    for place in range(start, start + args.tokens - 1):
        began = time.perf_counter()
        tokens.append(decode(model, cache, tokens[-1], positions[:, [place]], *settings))
        seconds.append(time.perf_counter() - began)
    return torch.cat(tokens, 1), statistics.median(seconds)


def compare_serving(model, batch, args):
    options = {"frozen": True, "fuse_random": args.fuse_random}
    compiled = torch.compile(step, backend="accel", fullgraph=True, options=options)
    (got, ours), (want, theirs) = (serve(each, model, batch, args) for each in (compiled, step))
    print(f"A token takes {ours * 1e3:.1f} ms, and {theirs * 1e3:.1f} ms in eager.")
    return got, None if args.fuse_random else want  # which draws other numbers


def compare_generate(model, batch, args):
    settings = {"do_sample": False, "num_beams": args.beams, "max_new_tokens": args.tokens}
    settings["pad_token_id"] = model.config.eos_token_id
    want = model.generate(**batch, **settings)
    model.forward = torch.compile(model.forward, backend="accel")
    got = model.generate(**batch, **settings)
    return [each[:, batch["input_ids"].shape[1] :] for each in (got, want)]


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="to add to each prompt")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fuse-random", action="store_true", help="draw inside the kernels")
    parser.add_argument("--beams", type=int, help="search with generate() instead of sampling")
    args = parser.parse_args(argv)
    if not (all(args.prompts) and args.tokens > 1 and args.temperature > 0 and 0 < args.top_p <= 1):
        parser.error("it takes prompts, 2 tokens or more, a positive temperature, and p in (0, 1]")
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    batch = tokenizer(args.prompts, padding=True, return_tensors="pt")

    got, want = (compare_generate if args.beams else compare_serving)(model, batch, args)
    for prompt, tokens in zip(args.prompts, got):
        print(repr(prompt + tokenizer.decode(tokens)))
    if want is not None:
        if not got.equal(want):
            raise SystemExit("The tokens differ from eager's.")
        print("The tokens are eager's.")


if __name__ == "__main__":
    main()
