"""However a workload is spelled, it fuses: few kernels, no fallback, and no scores in memory."""

from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.casekit import StableTopk, difference
from tests.direct import capture, planned
from tests.spellings import SPELLINGS, described

MOST_KERNELS = 3
INTERMEDIATE_SHARE = 0.2  # of the largest tensor that eager touches
NEAR_TIES = 0.01
# Independent reductions of few rows are split one by one, and each takes two launches.
SEVERAL_REDUCTIONS = {"chamfer_distance", "one_cosine", "top5_accuracy"}
BEYOND_NKI = {"topk_of_doubles"}  # the chip has no float64
BEYOND_NKI |= {"grouped_router"}  # fused, but with larger intermediates
BEYOND_NKI |= {"half_search", "threshold_assigned"}  # past k = 64, a routine on stored scores wins


@cache
def captured(name, full_size):
    fn, descriptions = SPELLINGS[name]
    tensors = [described(text, full_size) for text in descriptions]
    module = capture(lambda *args: tree_leaves(fn(*args)), tensors, functional=True)
    return module, () if full_size else tensors  # static sizes are planned without the inputs


def compiled(name, target, full_size):
    module, tensors = captured(name, full_size)
    return planned(module, tensors, target), tensors


def largest_bytes(module):
    examples = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return max(x.untyped_storage().nbytes() for x in examples if isinstance(x, torch.Tensor))


@pytest.mark.quick_on("cpu", "triton", "nki")
@pytest.mark.parametrize("name", SPELLINGS)
def test_fuses_at_full_size(name, target):
    if target == "nki" and name in BEYOND_NKI:
        pytest.skip("a known limit of the target")
    result, _ = compiled(name, target, full_size=True)
    assert not result.fallbacks
    assert 1 <= len(result.plan.launches) <= MOST_KERNELS + 2 * (name in SEVERAL_REDUCTIONS)
    assert result.plan.intermediate_bytes <= INTERMEDIATE_SHARE * largest_bytes(result.module)


@pytest.mark.quick_on("loops")
@pytest.mark.parametrize("name", SPELLINGS)
def test_matches_eager(name, target):
    result, tensors = compiled(name, target, full_size=False)
    with StableTopk():
        want = tree_leaves(SPELLINGS[name][0](*tensors))
    assert result.plan.launches or (target == "nki" and name in BEYOND_NKI)
    assert not difference(result(*tensors), want, slack=NEAR_TIES), result
