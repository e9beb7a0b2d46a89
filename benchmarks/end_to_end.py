"""The parts that time whole models: one forward pass, generation, and a training step."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.contest import Entry, Record, Settings, contest
from benchmarks.peers import peers_for

# Naming the models here spares the other parts the import of transformers.
MODELS = ("gpt2_next_token", "semantic_search", "mixtral", "deepseek_v3", "dgcnn", "topk_sae")
TRAINED = ("topk_sae", "dgcnn")
NEW_TOKENS = 32
ROUNDING_NOISE = 1e-6  # all that there is to the gradient of a bias in front of a batch norm


def models() -> Iterator[Entry]:
    return (Entry(name, partial(_forward, name)) for name in MODELS)


def generation() -> Iterator[Entry]:
    yield Entry("gpt2_generate", _generate)


def training() -> Iterator[Entry]:
    return (Entry(name, partial(_train, name)) for name in TRAINED)


def _build(name: str, settings: Settings) -> tuple[Any, list[torch.Tensor]]:
    import transformers

    from benchmarks import models

    transformers.logging.disable_progress_bar()
    model: Any
    model, inputs = models.MODELS[name](settings.scale < 1)
    return model.to(settings.device), [tensor.to(settings.device) for tensor in inputs]


def _forward(name: str, settings: Settings) -> Record:
    model, inputs = _build(name, settings)
    calls = settings.calls(model, inputs, strict=False, frozen=True)
    record = contest(calls, settings, peers=peers_for(name, model, inputs))
    return record if inputs[0].is_floating_point() else record | {"tokens": inputs[0].numel()}


def _generate(settings: Settings) -> Record:
    """Greedy decoding of one prompt, with the key-value cache and a compiled `forward`."""
    model, (ids, mask, _) = _build("gpt2_next_token", settings)
    prompt = ids[:1, mask[0].bool()]
    count = min(NEW_TOKENS, model.lm.config.n_positions - prompt.shape[1])
    arguments = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
    calls = {}
    for name, compiler in settings.compilers(strict=False).items():
        lm = copy.copy(model.lm)  # shares the weights
        lm.forward = compiler(lm.forward)
        calls[name] = partial(lm.generate, prompt, attention_mask=prompt * 0 + 1, **arguments)
    return contest(calls, settings, agree=torch.equal) | {"tokens": count}


def _train(name: str, settings: Settings) -> Record:
    """Forward in training mode, backward, and SGD at a rate of zero, so weights stay equal."""
    model, inputs = _build(name, settings)
    parameters = list(model.train().requires_grad_().parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.0)

    @torch.enable_grad()
    def step(forward: Any) -> list[torch.Tensor]:
        loss = forward(*inputs)[0].square().mean()
        loss.backward()
        optimizer.step()
        results = [loss.detach(), *(parameter.grad for parameter in parameters)]
        optimizer.zero_grad()
        return results

    compilers = settings.compilers(strict=False)
    calls = {name: partial(step, compiler(model)) for name, compiler in compilers.items()}
    return contest(calls, settings, agree=_close_in_norm)


def _close_in_norm(got: torch.Tensor, want: torch.Tensor) -> bool:
    """A near tie that falls the other way moves every element of a gradient a little."""
    return bool((got - want).norm() <= 0.01 * want.norm() + ROUNDING_NOISE)
