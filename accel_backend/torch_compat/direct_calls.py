"""Calls a graph that writes its inputs without AOTAutograd's wrappers, where those do nothing else.

They cost about as much as the write of one token into a cache and a small read of it together.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Writes(NamedTuple):
    """The graph's first results are the new values of the inputs at `places`."""

    inputs: int
    places: tuple[int, ...]


_offered: ContextVar[list[tuple[Callable[..., Any], Writes]]] = ContextVar("offered")


def plain_writes(updates: dict[int, int]) -> Writes | None:
    """While an inference graph is compiled: its writes, if nothing else needs a wrapper."""
    context = torch._guards.TracingContext.try_get()
    known: Any = context and context.fw_metadata
    if not updates or known.grad_enabled_mutation is not None or known.num_intermediate_bases:
        return None
    results = ((each.output_type.name, each.dynamic_dims) for each in known.output_info)
    if known.is_rng_op_functionalized or any(kind != "non_alias" or dims for kind, dims in results):
        return None
    return Writes(len(known.input_info), tuple(updates.values()))


def offer(graph: Callable[..., Any], writes: Writes | None) -> None:
    """Of a graph that has just been compiled, or has come from AOTAutograd's cache."""
    if writes:
        _offered.get([]).append((graph, writes))


@contextlib.contextmanager
def offers() -> Iterator[list[tuple[Callable[..., Any], Writes]]]:
    token = _offered.set([])
    try:
        yield _offered.get()
    finally:
        _offered.reset(token)


def directly(
    wrapped: Callable[..., Any], examples: Sequence[Any], graph: Callable[..., Any], writes: Writes
) -> Callable[..., Any]:
    """Inputs that share memory, or are subclasses, do not reach the graph as they are given."""
    are_plain = all(type(x) in _PLAIN or isinstance(x, int | torch.SymInt) for x in examples)
    if len(examples) != writes.inputs or not are_plain or torch._C._is_any_autocast_enabled():
        return wrapped
    places = writes.places

    def call(*args: Any) -> Any:
        if torch.is_grad_enabled():
            return wrapped(*args)
        written = [args[place] for place in places]
        torch.autograd.graph.increment_version(written)
        results = graph([*args])
        for old, new in zip(written, results):
            if new is not old:
                old.copy_(new)
        return results[len(places) :]

    return call
