"""FlexAttention, traced as the products and the softmax that it stands for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx import GraphModule


def write_out_flex_attention(module: GraphModule) -> None:
    """In a Dynamo graph. Its functions then become ordinary elementwise work, and so fuse."""
    for graph in (each for each in module.modules() if isinstance(each, GraphModule)):
        calls = [node for node in graph.graph.nodes if _is_flex_attention(node.target)]
        for node in calls:
            node.target = flex_attention
        if calls:
            graph.recompile()


def _is_flex_attention(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() == "flex_attention"


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and to base 2 the logsumexp and the peak. As in eager, `mask_mod` alone masks."""
    from torch._higher_order_ops.flex_attention import _permute_strides
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    if (sharing := query.shape[1] // key.shape[1]) != 1:
        key, value = (x.repeat_interleave(sharing, 1) for x in (key, value))
    working = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(working) @ key.to(working).mT * scale
    places = [torch.arange(size, device=query.device) for size in scores.shape]
    score_mod = _vmap_for_bhqkv(score_mod, prefix=(0,), suffix=(None,) * len(score_buffers))
    mask_mod = _vmap_for_bhqkv(block_mask[-1], prefix=(), suffix=(None,) * len(mask_buffers))
    with TransformGetItemToIndex():
        counts = mask_mod(*places, *mask_buffers)
        scores = torch.where(counts, score_mod(scores, *places, *score_buffers), -math.inf)
    scores = scores.to(working)
    result = torch._safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    statistics = (x / math.log(2) for x in (scores.logsumexp(-1), scores.amax(-1)))
    return _permute_strides(result, query.stride()), *statistics  # type: ignore[return-value]
