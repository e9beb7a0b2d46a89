"""One entry of the benchmark: its contenders are checked, and then timed and weighed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from accel_backend.tools.comparison import agreement
from benchmarks.timing import Call, interleaved, peak_bytes, seconds, waiter

Record = dict[str, Any]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

NEAR_TIES = 0.002  # the share of a result that ties and last-bit differences may reorder


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    scale: float = 1.0  # below 1, inputs shrink and models are tiny
    rounds: int = 7
    inductor: bool = True

    def compilers(self, strict: bool = True, inductor: bool = True) -> dict[str, Compiler]:
        compilers: dict[str, Compiler] = {"eager": lambda fn: fn}
        if inductor and self.inductor:
            compilers["inductor"] = torch.compile
        compilers["accel"] = partial(torch.compile, backend="accel", options={"strict": strict})
        return compilers

    def calls(self, fn: Any, inputs: Sequence[torch.Tensor], **choices: bool) -> dict[str, Call]:
        inputs = [tensor.to(self.device) for tensor in inputs]
        compilers = self.compilers(**choices)
        return {name: partial(compiler(fn), *inputs) for name, compiler in compilers.items()}


@dataclass(frozen=True)
class Entry:
    name: str
    measure: Callable[[Settings], Record]


def tensors(results: Any) -> Iterator[torch.Tensor]:
    if isinstance(results, torch.Tensor):
        yield results
    else:
        for each in results:
            yield from tensors(each)


def nearly_all_agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    return int((~agreement(got, want)).sum()) <= NEAR_TIES * want.numel()


def contest(
    calls: Mapping[str, Call],
    settings: Settings,
    *,
    expected: Call | None = None,
    agree: Callable[[torch.Tensor, torch.Tensor], bool] = nearly_all_agree,
    yardsticks: Mapping[str, Call] | None = None,
    budget_seconds: float = 4.0,
) -> Record:
    """accel's results must be eager's, or `expected`'s. Yardsticks are only timed."""
    wait, results, first_call = waiter(settings.device), {}, {}
    for name, call in calls.items():
        first_call[name] = seconds(lambda n=name, c=call: results.update({n: c()}), wait)
    wanted = tensors(expected() if expected else results["eager"])
    for number, (got, want) in enumerate(zip(tensors(results["accel"]), wanted, strict=True)):
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not agree(got, want):
            raise WrongResult(f"result {number} is not eager's")
    results.clear()
    everyone = {**calls, **(yardsticks or {})}
    timings = interleaved(everyone, wait, rounds=settings.rounds, budget_seconds=budget_seconds)
    medians = {name: timing.median for name, timing in timings.items()}
    return {
        "seconds": medians,
        "speedup": min(medians[name] for name in calls if name != "accel") / medians["accel"],
        "samples": {name: list(timing.samples) for name, timing in timings.items()},
        "first_call_seconds": first_call,
        "peak_bytes": {name: peak_bytes(call, settings.device) for name, call in calls.items()},
    }
