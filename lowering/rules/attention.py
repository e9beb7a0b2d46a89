"""Torch's fused attention, said as the products and the softmax that it stands for."""

import math

import torch

from lowering.ir.folds import SOFTMAX
from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.sparsity import listed, times_listed
from lowering.rules.views import transpose
from lowering.sizes import Size, exact_quotient

FEW_QUERIES = 16


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def scaled_dot_product_attention(
    b: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> tuple[Operand, Operand]:
    """A row that is all masked gives zeros, and 0 for its logsumexp."""
    if dropout_p:
        raise Refusal("eager has no dropout in this operator")
    scores = scaled_scores(b, query, key, scale)
    if attn_mask:
        if attn_mask.dtype not in (query.dtype, torch.float32) or attn_mask.ndim not in (2, 4):
            raise Refusal("eager takes a mask of 2 or 4 dimensions, in float32 or the query's type")
        scores = scores + b.expand(attn_mask.to(scores.dtype), scores.shape)
    if is_causal:
        is_ahead = b.places(query.shape[2], trailing_dims=1) < b.places(key.shape[2])
        scores = b.where(is_ahead, -math.inf, scores)
    return attend(b, scores, value, nothing=0.0)


@rule(aten._scaled_dot_product_efficient_attention.default)
def decoding_step_on_a_gpu(
    b: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_bias: Operand | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Operand, None, None, None]:
    """This kernel of torch's gives a head one program, and reads the keys that its mask hides."""
    if compute_log_sumexp or dropout_p or not b.sizes.at_most(query.shape[2], FEW_QUERIES):
        raise Refusal("the vendor's attention serves all but a decoding step")
    result, _ = scaled_dot_product_attention(
        b, query, key, value, is_causal=is_causal, attn_mask=attn_bias, scale=scale
    )
    return result, None, None, None


def scaled_scores(b: Builder, query: Operand, key: Operand, scale: float | None) -> Operand:
    """`[batch, heads, queries, keys]`, unrounded."""
    if not b.target.limits.chains_products:
        raise Refusal("the target holds one product in a kernel")
    if not query.dtype.is_floating_point or not b.sizes.equal(query.shape[3], key.shape[3]):
        raise Refusal("queries and keys must be floats of one depth")
    scale = b.sizes.fix(query.shape[3]) ** -0.5 if scale is None else scale
    return b.matmul(query, transpose(b, _for_each_head(b, key, query.shape[1]), 2, 3)) * scale


def attend(b: Builder, scores: Operand, value: Operand, nothing: float) -> tuple[Operand, Operand]:
    """The weighted values and the logsumexp, which is `nothing` where all of a row is masked."""
    if not b.sizes.equal(scores.shape[3], value.shape[2]):
        raise Refusal("there is not one value for each key")
    if sparse := listed(b, scores, 3, -math.inf):
        scores = Operand(b, sparse.values)
    shift, total = b.fold(SOFTMAX, scores, [3])
    is_empty = total.apply("eq", 0)
    weights = (scores - shift).apply("exp") * b.where(is_empty, 0, 1 / total)
    weights, value = weights.to(value.dtype), _for_each_head(b, value, scores.shape[1])
    result = times_listed(b, weights, sparse.places, value) if sparse else b.matmul(weights, value)
    logsumexp = b.where(is_empty, nothing, total.apply("log") + shift)
    return result, b.reshape(logsumexp, scores.shape[:3])


def _for_each_head(b: Builder, x: Operand, heads: Size) -> Operand:
    """Neighbouring heads share their keys and values. It is a view, so nothing is copied."""
    batch, own, *rest = x.shape
    if b.sizes.equal(own, heads):
        return x
    if (sharing := exact_quotient(b.sizes.fix(heads), b.sizes.fix(own))) is None:
        raise Refusal("the heads do not fall into equal groups")
    repeated = b.expand(b.unsqueeze(x, 2), (batch, own, sharing, *rest))
    return b.reshape(repeated, (batch, own * sharing, *rest))
