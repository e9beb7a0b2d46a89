"""The workloads at full size, by the cost model. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from benchmarks import neuron, neuron_recordings
from benchmarks.workloads import WORKLOADS
from lowering.sizes import Sizes
from lowering.targets.nki import families, planning
from lowering.targets.nki.chips import CHIPS, PARTITIONS
from lowering.targets.nki.estimate import MOST_UNROLLED
from tests.casekit import LargestTensor
from tests.direct import capture, planned
from tests.nki.kernels import check, conditions, explain, whole

# AWS's fully optimised tutorial matmul, by `python -m benchmarks.neuron compare`.
AWS_MATMUL_SECONDS = 245.3e-6
# Its `rotational_topk` by the same command, for rows, their length and k.
AWS_TOPK_SECONDS = {
    (8, 4096, 64): 39.8e-6,
    (8, 32768, 256): 141.5e-6,
    (16, 65536, 128): 184.3e-6,
    (1, 151936, 2048): 2483.8e-6,
}


def sampler(logits):
    best, tokens = (logits / 0.7).topk(50)
    return best.softmax(-1), tokens


def penalised(logits, history):
    return logits.scatter(1, history, logits.gather(1, history) * 0.8).topk(40)


F32, BF16, I64 = torch.float32, torch.bfloat16, torch.int64
# Each needs a layout or a step of its own, or fusing would cost more than it saves.
FUSIONS = {
    "down the columns": (lambda x: (x - x.mean(0)) / x.std(0), [(F32, 16384, 256)]),
    "norm of few rows": (lambda x: F.silu(F.group_norm(x, 32)), [(F32, 2, 320, 64, 64)]),
    "deep maximum": (lambda x, w: (x @ w.T).amax(1), [(BF16, 1024, 8192), (BF16, 4096, 8192)]),
    "stored scores": (lambda x, w: (x @ w.T).softmax(1), [(BF16, 256, 128), (BF16, 32000, 128)]),
    "deep router": (lambda x, w: (x @ w.T).topk(8), [(BF16, 2048, 7168), (BF16, 256, 7168)]),
    "few queries": (lambda q, c: (q @ c.T).topk(64), [(BF16, 16, 128), (BF16, 200_000, 128)]),
    "few maxima": (lambda q, c: (q @ c.T).argmax(1), [(BF16, 8, 128), (BF16, 200_000, 128)]),
    "one sampler": (sampler, [(BF16, 1, 128256)]),
    "penalty": (penalised, [(F32, 32, 128256), (I64, 32, 1024)]),
    "points": (
        lambda a, b: (a[:, None] - b).square().sum(-1).argmin(1),
        [(F32, 4096, 3), (F32, 1024, 3)],
    ),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_fits_and_keeps_its_scores_on_chip(name):
    fn, inputs = WORKLOADS[name].build(1.0)
    report = explain(fn, *inputs)
    assert report.kernels and not report.fallbacks
    for kernel in report.kernels:
        assert 0 < kernel.inspect("trn2").sbuf_bytes <= PARTITIONS * CHIPS["trn2"].sbuf_bytes
    with LargestTensor() as largest:
        fn(*(x.to("meta") for x in inputs))
    assert report.intermediate_bytes <= largest.nbytes / 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filtered_search", "knn_graph", "pointnet_pool"])
def test_fusion_pays(name):
    fn, inputs = WORKLOADS[name].build(1.0)
    assert neuron.unfused_seconds(fn, *inputs) >= 1.5 * neuron.estimated_seconds(fn, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSIONS)
def test_fusing_is_not_slower_than_not_fusing(name):
    fn, tensors = FUSIONS[name]
    with FakeTensorMode():
        inputs = [torch.zeros(shape, dtype=dtype) for dtype, *shape in tensors]
    assert neuron.estimated_seconds(fn, *inputs) <= neuron.unfused_seconds(fn, *inputs)


@pytest.mark.parametrize(("rows", "n", "k"), AWS_TOPK_SECONDS)
def test_topk_is_level_with_awss(rows, n, k):
    x = [torch.empty(rows, n)]
    (launch,) = planned(capture(lambda x: x.topk(k), x), x, "nki").plan.launches
    inspection = launch.runtime.inspect(launch.program, "trn2", Sizes())
    assert inspection.estimated_seconds <= AWS_TOPK_SECONDS[rows, n, k]


@pytest.mark.slow
@pytest.mark.parametrize("name", neuron_recordings.PROGRAMS)
def test_within_a_tenth_of_the_better_recorded_time(name):
    fn, shapes, dtype, *recorded = neuron_recordings.PROGRAMS[name]
    with FakeTensorMode():
        inputs = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    assert neuron.estimated_seconds(fn, *inputs) * 1e6 <= 1.1 * min(filter(None, recorded))


def test_matmul_is_level_with_awss(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    operands = [torch.zeros(1024, n, dtype=torch.float16) for n in (4096, 2048)]
    (launch,) = planned(capture(lambda a, b: [a.T @ b], operands), operands, "nki").plan.launches
    inspection = launch.runtime.inspect(launch.program, "trn2", Sizes())
    assert inspection.estimated_seconds <= AWS_MATMUL_SECONDS


def test_a_long_loop_is_rolled_at_little_cost():
    def inspected(rows):
        (kernel,) = explain(lambda x: x.topk(8), torch.zeros(rows, 16)).kernels
        return kernel.inspect("trn2")

    short, long = inspected(2**15), inspected(2**19)
    assert long.instructions < 1.5 * MOST_UNROLLED < 16 * short.instructions
    assert long.estimated_seconds < 1.2 * 16 * short.estimated_seconds


def test_both_cores_make_the_same_trips_in_a_wide_linear_layer():
    """The simulator refuses cores whose rolled loops differ."""
    operands = [torch.empty(rows, 4096, dtype=torch.bfloat16) for rows in (4096, 11008)]
    graph = capture(lambda x, weight: [x @ weight.T], operands)
    (launch,) = planned(graph, operands, "nki").plan.launches
    assert "fori_loop" in launch.program.source
    assert launch.runtime.inspect(launch.program, "trn2", Sizes()).hbm_bytes


def test_a_launch_is_estimated_on_the_cores_that_it_would_use(monkeypatch):
    (kernel,) = explain(lambda x: x.amax(1), torch.zeros(4096, 2048)).kernels
    both = kernel.inspect("trn2")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    one = kernel.inspect("trn2")
    assert both.hbm_bytes == one.hbm_bytes
    assert both.estimated_seconds < 0.7 * one.estimated_seconds


def test_an_unknown_chip_is_an_error():
    (kernel,) = explain(lambda x: x + 1, torch.zeros(4)).kernels
    with pytest.raises(ValueError, match="trn1, trn2, trn3"):
        kernel.inspect("sm_90")


@pytest.mark.parametrize(
    ("rows", "finish"),
    [
        pytest.param(512, lambda x: x, id="even"),
        pytest.param(530, lambda x: x, id="overlapping"),
        pytest.param(530, lambda x: (x.topk(3), x.amax(1)), id="searched"),
        pytest.param(512, lambda x: x.logsumexp(1), id="folded", marks=pytest.mark.slow),
    ],
)
def test_tiles_of_rows_share_the_pieces_of_a_deep_product(rows, finish, monkeypatch):
    def stacked_only(kernel):
        if not kernel.dots:
            return families.layouts(kernel)
        return families._stacked_families(kernel, max(kernel.rows, key=lambda row: row.size))

    monkeypatch.setattr(families, "DEPTH_TILE", 128)
    monkeypatch.setattr(planning, "layouts", stacked_only)
    monkeypatch.setattr(planning, "LIMITS", replace(planning.LIMITS, on_chip=8))
    operands = whole(rows, 200), whole(200, 19), whole(rows, 1)
    with conditions(cores=2, width=32):
        report = check(lambda a, b, c: finish(a @ b + c), *operands)
    assert "r0_stack" in report.kernels[0].source
