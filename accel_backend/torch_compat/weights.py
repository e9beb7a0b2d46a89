"""Which inputs of a traced graph are the parameters and buffers of modules."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import descriptors
from torch.fx import GraphModule, Node

_IN_A_MODULE = re.compile(r"\._(parameters|buffers)\[[^\[]*\]$")


def weights_of(module: GraphModule, example_inputs: Sequence[Any]) -> tuple[int, ...]:
    """Their places among the inputs of Dynamo's graph. A cache at a static address is not one."""
    if any(isinstance(x, list | tuple | dict) for x in example_inputs):
        return ()  # AOTAutograd flattens those, which shifts the places
    inputs = zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
    return tuple(
        place
        for place, (node, x) in enumerate(inputs)
        if isinstance(x, torch.nn.Parameter)
        or (isinstance(x, torch.Tensor) and _IN_A_MODULE.search(_source(node)))
    )


def mark_frozen(graph: GraphModule, weights: Collection[int], is_inference: bool) -> None:
    """Sets `meta["is_frozen"]` on those that AOTAutograd's graph neither writes nor trains."""
    context = torch._guards.TracingContext.try_get()
    known: Any = context and context.fw_metadata
    inputs = {
        node: _whole(node.meta.get("desc")) for node in graph.graph.find_nodes(op="placeholder")
    }
    wholes = [
        each
        for each in dict.fromkeys(inputs.values())
        if not isinstance(each, descriptors.ForwardTokenAOTInput)
    ]
    if not known or len(wholes) != len(known.input_info):
        return
    frozen = {
        whole
        for whole, use in zip(wholes, known.input_info, strict=True)
        if isinstance(whole, descriptors.PlainAOTInput)
        and whole.idx in weights
        and not (use.mutates_data or use.mutates_metadata)
        and (is_inference or not use.requires_grad)
    }
    for node, whole in inputs.items():
        node.meta["is_frozen"] = whole in frozen and isinstance(node.meta["val"], torch.Tensor)


def _source(node: Node) -> str:
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name  # a method in older releases


def _whole(described: Any) -> Any:
    """The argument of which an input is a part, as a tensor subclass has several."""
    while hasattr(described, "base"):
        described = described.base
    return described
