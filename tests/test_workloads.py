"""The benchmark's workloads and models: right when small, and fully fused at full size."""

import pytest

from benchmarks.models import MODELS
from benchmarks.workloads import WORKLOADS
from tests.harness import check

NEAR_TIES = 0.002  # the share of results that a last-bit difference in a score may reorder
# The only fallbacks: positions summed from an int64 mask, and the angles of rotary embeddings.
BEYOND_NKI = {
    "gpt2_next_token": {"aten.cumsum"},
    "mixtral": {"aten.cumsum", "aten.sin", "aten.cos"},
    "deepseek_v3": {"aten.cumsum", "aten.sin", "aten.cos"},
}


@pytest.mark.quick_on("cpu", "triton", "nki")
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, target):
    fn, inputs = WORKLOADS[name].build(0.01)
    check(fn, inputs, target=target, slack=NEAR_TIES)


@pytest.mark.quick_on("cpu", "triton", "nki")
@pytest.mark.parametrize("name", MODELS)
def test_model(name, target):
    model, inputs = MODELS[name](True)
    allowed = BEYOND_NKI.get(name, ()) if target == "nki" else ()
    check(model, inputs, target=target, slack=NEAR_TIES, eager=allowed)
