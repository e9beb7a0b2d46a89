"""Products whose factors are 8-bit integers."""

import torch

from lowering.refusal import Refusal
from lowering.rules.builder import Builder
from lowering.rules.operand import Operand
from lowering.rules.registry import aten, rule
from lowering.rules.views import transpose

_ACTIVATIONS = (torch.float32, torch.float16, torch.bfloat16)


@rule(aten._int_mm.default)
def integer_product(b: Builder, left: Operand, right: Operand) -> Operand:
    if right.dtype != torch.int8 or left.dtype not in (torch.int8, torch.uint8):
        raise Refusal("eager multiplies only 8-bit integers")
    if left.dtype != right.dtype:
        left, right = left.to(torch.int16), right.to(torch.int16)
    return b.matmul(left, right)


@rule(aten._weight_int8pack_mm.default)
def product_with_int8_weights(b: Builder, x: Operand, weight: Operand, steps: Operand) -> Operand:
    if x.dtype not in _ACTIVATIONS or (weight.dtype, steps.dtype) != (torch.int8, x.dtype):
        raise Refusal("eager takes int8 weights, and steps of the activations' type")
    if steps.ndim != 1 or not b.sizes.equal(steps.shape[0], weight.shape[0]):
        raise Refusal("there is not one step for each row of the weights")
    if not b.sizes.equal(x.shape[1], weight.shape[1]):
        raise Refusal("the factors differ in depth")
    return b.matmul(x, transpose(b, weight).to(x.dtype)) * steps.widened()
