"""The cost model, and inspecting kernels without data."""

import statistics

import pytest

from accel_backend.nki import SimulationError
from accel_backend.nki.inspection import TensorSpec, inspect
from benchmarks.neuron_recordings import HELD_OUT, errors
from lowering.targets.nki import costs
from lowering.targets.nki.chips import CHIPS, TRN2, Engine
from tests.nki.snippets import simulated_kernel

SMALL = TensorSpec((8, 16), "float32")
TILE_BYTES = 128 * 4096 * 4
STEP = """
    data = empty((128, 16384, 4096), buffer=nl.hbm).permute((1, 0, 2))
    def step(i):
        tile = empty((128, 4096))
        nisa.dma_copy(tile, data[i])
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)
"""


def inspected(snippet, chip="trn2", cores=1):
    kernel = simulated_kernel(snippet, ending="\n    return x")
    return inspect(kernel[cores], SMALL, SMALL, chip=chip)


@pytest.mark.parametrize(("name", "teraflops"), [("trn1", 92), ("trn2", 79), ("trn3", 79)])
def test_matmul_formula_gives_the_documented_peak(name, teraflops):
    seconds = costs.seconds(CHIPS[name], Engine.tensor, costs.matmul_cycles(128, 512))
    assert 2 * 128 * 128 * 512 / seconds == pytest.approx(teraflops * 1e12, rel=0.01)


def test_dma_needs_many_partitions_and_long_runs():
    peak = costs.dma_seconds(TRN2, 368_000)
    assert peak == pytest.approx(1e-6)
    assert costs.dma_seconds(TRN2, 368_000, partitions=8) == pytest.approx(16 * peak)
    assert peak < costs.dma_seconds(TRN2, 368_000, run_bytes=2048) < 1.1 * peak
    assert costs.dma_seconds(TRN2, 368_000, run_bytes=4) > 10 * peak


@pytest.mark.parametrize(
    ("instruction", "cycles", "hertz"),
    [
        ("nisa.tensor_copy(t, wide)", 512, 0.96e9),
        ("nisa.tensor_copy(t.view(nl.float16), wide.view(nl.float16))", 256, 0.96e9),
        ("nisa.tensor_copy(t.view(nl.uint16), wide.view(nl.uint16))", 1024, 0.96e9),
        ("nisa.tensor_copy(t[:, 0], wide[:, 0])", 64, 0.96e9),
        ("nisa.tensor_tensor(t, wide, wide, nl.add)", 512, 0.96e9),
        ("nisa.tensor_tensor(t, wide, p, nl.add)", 512, 0.96e9),
        ("nisa.reciprocal(t, wide)", 4096, 0.96e9),
        ("nisa.max8(t[:, 0:8], wide)", 512, 0.96e9),
        ("nisa.activation_reduce(t, nl.exp, wide, nl.add, empty((128, 1)))", 576, 1.2e9),
        ("nisa.iota(t, [[1, 512]])", 662, 1.2e9),
        ("nisa.nc_matmul(p, wide[:, 0:128], wide)", 2048, 2.4e9),
    ],
)
def test_instruction_cost(instruction, cycles, hertz):
    def repeated(times):
        return inspected(f"""
            wide, p = full(1.0, (128, 512)), full(1.0, (128, 512), buffer=nl.psum)
            for _ in range({times}):
                t = empty((128, 512))
                {instruction}
        """).estimated_seconds

    cycles += 0 if "matmul" in instruction else costs.INSTRUCTION_CYCLES
    assert (repeated(60) - repeated(40)) / 20 == pytest.approx(cycles / hertz)


def test_fresh_tiles_let_dma_and_compute_overlap_and_a_reused_one_does_not():
    unrolled = STEP + "    for i in range(50): step(i)"
    reused = unrolled.replace("tile = empty((128, 4096))", "tile = shared").replace(
        "    def step", "    shared = empty((128, 4096))\n    def step"
    )
    transfer, compute = TILE_BYTES / 368e9, 4096 / 0.96e9
    running = inspected(unrolled).estimated_seconds - costs.LAUNCH_SECONDS
    assert running == pytest.approx(50 * transfer, rel=0.05)
    assert inspected(reused).estimated_seconds > 50 * (transfer + compute)


def test_small_transfers_cost_their_issue():
    few, many = (inspected(f"for _ in range({n}): nl.load(x)") for n in (10, 30))
    added = many.estimated_seconds - few.estimated_seconds
    assert added == pytest.approx(20 * costs.DMA_ISSUE_SECONDS)


@pytest.mark.parametrize("most_microseconds", [400, pytest.param(5000, marks=pytest.mark.slow)])
def test_error_on_recorded_kernels_that_were_not_fitted(most_microseconds):
    recordings = [each for each in HELD_OUT if each.microseconds < most_microseconds]
    assert statistics.fmean(map(abs, errors(recordings))) < 0.25


def test_rolled_loop_costs_its_body_times_the_trip_count():
    none, one, many = (inspected(STEP + f"    nl.fori_loop(0, {n}, step)") for n in (0, 1, 16384))
    body_seconds = one.estimated_seconds - none.estimated_seconds
    assert many.estimated_seconds == pytest.approx(none.estimated_seconds + 16384 * body_seconds)
    assert many.hbm_bytes == none.hbm_bytes + 16384 * TILE_BYTES
    assert many.instructions == one.instructions
    assert many.sbuf_bytes == TILE_BYTES


def test_psum_is_counted_in_banks_and_traffic_over_both_cores():
    inspection = inspected("full(0.0, (8, 513), buffer=nl.psum)", cores=2)
    assert inspection.psum_bytes == 128 * 2 * 2048
    assert inspection.hbm_bytes == 2 * 2 * 8 * 16 * 4
    assert "an estimated" in str(inspection)


def test_capacity_depends_on_the_chip():
    assert inspected("full(0.0, (8, 60000))", "trn3").sbuf_bytes == 128 * 240_000
    with pytest.raises(SimulationError, match="SBUF overflows"):
        inspected("full(0.0, (8, 60000))", "trn2")


@pytest.mark.parametrize(
    ("snippet", "reason"),
    [
        (STEP + "    nl.fori_loop(0, 16385, step)", "out of bounds"),
        ("nisa.tensor_copy(a, out)", "never written"),
        ("nl.while_loop(nisa.register_alloc(1), print)", "cannot be estimated"),
    ],
)
def test_faults_found_without_data(snippet, reason):
    with pytest.raises(SimulationError, match=reason):
        inspected(snippet)
