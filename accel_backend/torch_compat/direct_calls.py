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
    are_plain: bool  # so that nothing else needs a wrapper


_offered: ContextVar[list[tuple[Callable[..., Any], Writes]]] = ContextVar("offered")


def writes_of(updates: dict[int, int]) -> Writes | None:
    """Of the inference graph that is being compiled."""
    if not updates:
        return None
    context = torch._guards.TracingContext.try_get()
    known: Any = context and context.fw_metadata
    needs_wrappers = (
        known.grad_enabled_mutation is not None
        or known.num_intermediate_bases
        or known.is_rng_op_functionalized
        or any(x.output_type.name != "non_alias" or x.dynamic_dims for x in known.output_info)
    )
    return Writes(len(known.input_info), tuple(updates.values()), not needs_wrappers)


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
    """Subclasses do not reach the graph as they are given."""
    are_plain = all(type(x) in _PLAIN or isinstance(x, int | torch.SymInt) for x in examples)
    if not (are_plain and writes.are_plain) or torch._C._is_any_autocast_enabled():
        return wrapped
    places, set_grad_enabled = writes.places, torch._C._set_grad_enabled
    is_tracked = any(isinstance(x, torch.Tensor) and x.requires_grad for x in examples)

    def without_grad(*args: Any) -> Any:
        set_grad_enabled(False)
        try:
            return call(*args)
        finally:
            set_grad_enabled(True)

    def call(*args: Any) -> Any:
        if torch.is_grad_enabled():
            return (wrapped if is_tracked else without_grad)(*args)
        written = [args[place] for place in places]
        torch.autograd.graph.increment_version(written)
        results = graph([*args])
        for old, new in zip(written, results):
            if new is not old:
                old.copy_(new)
        return results[len(places) :]

    return call
