"""The benchmark's workloads and models: right when small, and fully fused at full size."""

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks.models import MODELS
from benchmarks.serving import SERVING
from benchmarks.workloads import WORKLOADS
from tests.direct import capture, planned
from tests.harness import check

NEAR_TIES = 0.002  # the share of results that a last-bit difference in a score may reorder
MOST_KERNELS = 6
# The only fallbacks: positions summed from an int64 mask, and the angles of rotary embeddings.
BEYOND_NKI = {
    "gpt2_next_token": {"aten.cumsum"},
    "mixtral": {"aten.cumsum", "aten.sin", "aten.cos"},
    "deepseek_v3": {"aten.cumsum", "aten.sin", "aten.cos"},
}


@pytest.mark.quick_on("cpu", "triton")
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, target):
    fn, inputs = WORKLOADS[name].build(0.01)
    check(fn, inputs, target=target, slack=NEAR_TIES)


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVING)
def test_serving_workload(name, target):
    fn, inputs = SERVING[name].build(0.01)
    check(fn, inputs, target=target, slack=NEAR_TIES)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("name", SERVING)
def test_serving_workload_fuses(name, target):
    fn, inputs = SERVING[name].build(0.01)
    module = capture(lambda *args: tree_leaves(fn(*args)), inputs, functional=True)
    plan = planned(module, inputs, target).plan
    assert 1 <= len(plan.launches) <= MOST_KERNELS and not [*plan.eager_operators()]


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("name", MODELS)
def test_model(name, target):
    model, inputs = MODELS[name](True)
    allowed = BEYOND_NKI.get(name, ()) if target == "nki" else ()
    check(model, inputs, target=target, slack=NEAR_TIES, eager=allowed)
