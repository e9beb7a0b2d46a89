"""One entry of the benchmark: its contenders are checked, and then timed and weighed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from accel_backend.runtime.cpu.runs import release_workspaces
from accel_backend.tools.comparison import agreement
from benchmarks.peers import NEEDS, Peer
from benchmarks.timing import Call, interleaved, peak_bytes, seconds, waiter

Record = dict[str, Any]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

NEAR_TIES = 0.002  # the share of a result that ties and last-bit differences may reorder
PEER_TOLERANCE = 2e-3
PAUSE_SECONDS = 0.05  # in which the threads of one runtime stop spinning, before another's turn


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    scale: float = 1.0  # below 1, inputs shrink and models are tiny
    rounds: int = 7
    inductor: bool = True
    peers: tuple[str, ...] = ()  # besides eager and Inductor

    def compilers(
        self, strict: bool = True, inductor: bool = True, frozen: bool = False
    ) -> dict[str, Compiler]:
        """`frozen` promises both compilers that weights will not change."""
        compilers: dict[str, Compiler] = {"eager": lambda fn: fn}
        if inductor and self.inductor:
            compilers["inductor"] = _inductor_with_freezing if frozen else torch.compile
        options = {"strict": strict, "frozen": frozen}
        compilers["accel"] = partial(torch.compile, backend="accel", options=options)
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
    peers: Mapping[str, Peer] | None = None,
    yardsticks: Mapping[str, Call] | None = None,
    budget_seconds: float = 4.0,
) -> Record:
    """accel's results must be eager's, or `expected`'s. Yardsticks are only timed."""
    wait, results, first_call = waiter(settings.device), {}, {}
    for name, call in calls.items():
        first_call[name] = seconds(lambda n=name, c=call: results.update({n: c()}), wait)
    wanted = list(tensors(expected() if expected else results["eager"]))
    for number, (got, want) in enumerate(zip(tensors(results["accel"]), wanted, strict=True)):
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not agree(got, want):
            raise WrongResult(f"result {number} is not eager's")
    admitted, left_out = _admitted(peers or {}, settings, wanted[0])
    results.clear()
    wanted.clear()
    timings = interleaved(
        {**calls, **admitted, **(yardsticks or {})},
        wait,
        rounds=settings.rounds,
        budget_seconds=budget_seconds,
        pause_seconds=PAUSE_SECONDS if admitted else 0,
    )
    medians = {name: timing.median for name, timing in timings.items()}
    return ratios({name: medians[name] for name in (*calls, *admitted)}) | {
        "seconds": medians,
        "left_out": left_out,
        "samples": {name: list(timing.samples) for name, timing in timings.items()},
        "first_call_seconds": first_call,
        "peak_bytes": {name: _peak_bytes(call, settings) for name, call in calls.items()},
    }


def ratios(times: Mapping[str, float]) -> Record:
    """accel's speed over that of the faster of eager and Inductor, and over the fastest of all."""
    others = {name: each for name, each in times.items() if name != "accel"}
    best = min(others, key=others.__getitem__)
    return {
        "speedup": min(others[name] for name in others if name not in NEEDS) / times["accel"],
        "best_peer": best,
        "over_best_peer": others[best] / times["accel"],
    }


def _admitted(
    peers: Mapping[str, Peer], settings: Settings, first: torch.Tensor
) -> tuple[dict[str, Call], dict[str, str]]:
    """The peers that can do the job, and why each other one cannot.

    Only the first result is compared: the others are positions, whose ties each breaks its own way.
    """
    admitted, left_out = {}, {}
    for name in (each for each in peers if each in settings.peers):
        try:
            call = peers[name]()
            if (results := call()) is not None:
                got = torch.tensor(results[0]).to(first.dtype).reshape(first.shape)
                close = torch.isclose(got, first, rtol=PEER_TOLERANCE, atol=PEER_TOLERANCE)
                if (~close).sum() > NEAR_TIES * first.numel():
                    raise WrongResult("its result is not eager's")
            admitted[name] = call
        except Exception as error:  # each has errors of its own for what it does not support
            left_out[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return admitted, left_out


def _peak_bytes(call: Call, settings: Settings) -> int | None:
    release_workspaces()  # or what accel keeps between calls would not count
    return peak_bytes(call, settings.device)


def _inductor_with_freezing(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo, too, has to see the setting, while it traces."""
    from torch._inductor import config

    compiled, was_called = torch.compile(fn), False

    def call(*inputs: Any) -> Any:
        nonlocal was_called
        if was_called:
            return compiled(*inputs)
        was_called = True
        with config.patch(freezing=True):
            return compiled(*inputs)

    return call
