"""The parts that time plain transformers: encoding beside other runtimes, and a decoding step."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import roofline
from benchmarks.contest import Entry, Record, Settings, contest, ratios
from benchmarks.peers import peers_for

ENCODERS = {"minilm": "semantic_search", "distilgpt2": "gpt2_next_token"}  # taken from these models
BATCHES = ((1, 16), (8, 128))
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONS, PROMPT, NEW_TOKENS = 1024, 16, 24


def encoding() -> Iterator[Entry]:
    for name, model in ENCODERS.items():
        for rows, length in BATCHES:
            yield Entry(f"{name}/{rows}x{length}", partial(_encode, model, rows, length))


def decoding() -> Iterator[Entry]:
    yield Entry("smollm2/float32", partial(_decode, False))
    yield Entry("smollm2/int8", partial(_decode, True))


class _Encoder(nn.Module):
    """A language model gives its last logits, and any other its hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        from benchmarks.models import last_logits

        if self.model.can_generate():
            return last_logits(self.model, ids, mask)
        return self.model(ids, attention_mask=mask).last_hidden_state


def _encode(name: str, rows: int, length: int, settings: Settings) -> Record:
    from benchmarks.models import MODELS

    (model,) = MODELS[name](settings.scale < 1)[0].children()
    length = min(length, model.config.max_position_embeddings)
    ids = torch.randint(model.config.vocab_size, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, 0] = 0  # or an export would drop the mask
    encoder = _Encoder(model).eval().to(settings.device)
    calls = settings.calls(encoder, (ids, mask), strict=False, frozen=True)
    record = contest(calls, settings, peers=peers_for("", encoder, (ids, mask)))
    return record | {"tokens": ids.numel()}


class _Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("steps", linear.weight.abs().amax(1) / 127)
        self.register_buffer("weight", (linear.weight / self.steps[:, None]).round().char())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.steps


def _decode(is_int8: bool, settings: Settings) -> Record:
    """The seconds are for one token, inside `generate()`, with a static cache."""
    lm = _decoder(settings.scale < 1).to(settings.device)
    for parent in list(lm.modules()) if is_int8 else ():
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Int8Linear(child))
    layers = (each for each in lm.modules() if isinstance(each, nn.Linear | _Int8Linear))
    readers = roofline.readers(sum(each.weight.nbytes for each in layers), settings.device)
    compilers = settings.compilers(strict=False)
    generators = {name: _generator(lm, compiler) for name, compiler in compilers.items()}
    calls = {name: partial(generate, 1 + NEW_TOKENS) for name, generate in generators.items()}
    yardsticks = readers | {"prefill": partial(generators["eager"], 1)}
    record = contest(calls, settings, agree=torch.equal, yardsticks=yardsticks)
    whole = record["seconds"]
    seconds = {name: (whole[name] - whole["prefill"]) / NEW_TOKENS for name in calls}
    floor = {"roofline_seconds": min(whole[name] for name in readers), "limit": "memory"}
    return record | {"seconds": seconds} | ratios(seconds) | floor


def _decoder(small: bool) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    if not small:
        return transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def _generator(model: Any, compiler: Callable[..., Any]) -> Callable[[int], Tensor]:
    """The prompt goes through eager, for every contender."""
    import transformers

    lm = copy.copy(model)  # shares the weights
    eager, compiled = lm.forward, compiler(lm.forward)
    lm.forward = lambda **given: (compiled if given["input_ids"].shape[1] == 1 else eager)(**given)
    cache = transformers.StaticCache(lm.config, POSITIONS)
    prompt = torch.arange(50, 50 + PROMPT, device=lm.device)[None]

    def generate(count: int) -> Tensor:
        cache.reset()
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        choices = {"do_sample": False, "disable_compile": True, "pad_token_id": 0}
        return lm.generate(prompt, past_key_values=cache, **choices, **counts)

    return generate
