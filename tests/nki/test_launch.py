"""The `simulated` block, kernel arguments and results, and two cores."""

import os
import sys
import types

import numpy as np
import pytest
import torch

import accel_backend.nki
from accel_backend.nki import SimulationError, simulated
from tests.nki.conftest import sdk_is_installed
from tests.nki.snippets import X, Y, simulated_kernel

TARGET = "NEURON_PLATFORM_TARGET_OVERRIDE"
COPY = "out = a"
HALF_EACH = """
    result = nl.ndarray((8, 16), nl.float32, nl.shared_hbm)
    rows = nl.ds(4 * nl.program_id(0), 4)
    nisa.dma_copy(result[rows], x[rows])
"""
RETURN_RESULT = "\n    return result"


def nki_modules():
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name.split(".")[0] in ("nki", "neuronxcc") or name.endswith("library.topk")
    }


def test_block_leaves_nothing_behind_even_after_an_error():
    modules, environment = nki_modules(), dict(os.environ)
    with pytest.raises(KeyError), simulated():
        import nki.typing

        os.environ[TARGET] = "trn1"
        raise KeyError(nki.typing.tensor, accel_backend.nki.topk)
    assert nki_modules() == modules
    assert dict(os.environ) == environment


def test_installed_package_is_hidden_and_restored(monkeypatch):
    installed = types.ModuleType("nki")
    monkeypatch.setitem(sys.modules, "nki", installed)
    with simulated():
        assert __import__("nki") is not installed
    assert __import__("nki") is installed


def test_blocks_nest():
    with simulated("trn1"):
        with simulated("trn3"):
            import nki.isa as nisa

            assert nisa.get_nc_version() == nisa.nc_version.gen4
        import nki.language as nl

        assert nl.tile_size.sbuf_fmax_bytes == 180_224


def test_unknown_chip():
    with pytest.raises(ValueError, match="trn1, trn2, trn3"), simulated("inf1"):
        pass


def test_kernel_keeps_its_chip_unless_a_block_names_another():
    kernel = simulated_kernel("nisa.exponential(out, a)", "trn3")
    np.testing.assert_allclose(kernel(X, Y), np.exp(X))
    with simulated("trn2"), pytest.raises(SimulationError, match="needs trn3"):
        kernel(X, Y)


@pytest.mark.skipif(sdk_is_installed(), reason="topk binds to the installed nki")
def test_topk_without_any_nki_says_what_to_do():
    with pytest.raises(ImportError, match="simulated"):
        from accel_backend.nki import topk  # noqa: F401


def test_misuse_outside_a_kernel():
    with simulated():
        import nki
        import nki.language as nl

        with pytest.raises(SimulationError, match="while a kernel"):
            nl.ndarray((1, 1), nl.float32)
        with pytest.raises(SimulationError, match="platform_target"):
            nki.jit(platform_target="trn2")
        with pytest.raises(SimulationError, match="1 or 2 cores"):
            simulated_kernel(COPY)[4]


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ([1, 2], "pass a tuple"),
        (X.astype(np.float64), "no type float64"),
        (X.astype(np.int64), "no type int64"),
        (X[:0], "cannot be empty"),
        (torch.ones(8, 16), "NumPy arrays"),
    ],
)
def test_bad_argument(argument, reason):
    with pytest.raises(SimulationError, match=reason):
        simulated_kernel(COPY)(argument, Y)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("None", "must return tensors"),
        ("a", "must be in nl.shared_hbm"),
        ("empty(buffer=nl.hbm)", "must be in nl.shared_hbm"),
        ("x, empty(buffer=nl.shared_hbm)", "never written"),
    ],
)
def test_bad_result(result, reason):
    with pytest.raises(SimulationError, match=rf"snippet.py:\d+: .*{reason}"):
        simulated_kernel(f"return {result}")(X, Y)


def test_strided_argument_is_read_and_written():
    target = np.zeros((16, 8), np.float32).T
    result = simulated_kernel("nisa.dma_copy(y, a); out = a")(np.asfortranarray(X), target)
    np.testing.assert_array_equal(result, X)
    np.testing.assert_array_equal(target, X)


def test_dead_tiles_give_up_their_room():
    snippet = """
        for step in range(4):
            nisa.tensor_copy(out, full(1.0 * step, (8, 50000))[:, 0:16])
    """
    assert (simulated_kernel(snippet)(X, Y) == 3).all()


def test_two_cores_share_the_result():
    kernel = simulated_kernel(HALF_EACH, ending=RETURN_RESULT)
    np.testing.assert_array_equal(kernel[2](X, Y), X)
    with pytest.raises(SimulationError, match=r"element \[4, 0\] of this result"):
        kernel(X, Y)


def test_core_sees_the_others_writes_only_after_a_barrier():
    read_first_half = "    nisa.dma_copy(a[0:4], result[0:4])"
    with pytest.raises(SimulationError, match="never written"):
        simulated_kernel(HALF_EACH + read_first_half, ending=RETURN_RESULT)[2](X, Y)
    barrier = "    nisa.core_barrier(result, (0, 1))\n"
    kernel = simulated_kernel(HALF_EACH + barrier + "    nl.load(result)", ending=RETURN_RESULT)
    np.testing.assert_array_equal(kernel[2](X, Y), X)


def test_cores_exchange_tiles():
    snippet = """
        me = nl.program_id(0)
        result = nl.ndarray((nl.num_programs(0), 8, 16), nl.float32, nl.shared_hbm)
        for _ in range(3):
            nisa.sendrecv(b if me else a, out, 1 - me, 1 - me, 0)
        nisa.dma_copy(result[me], out)
    """
    np.testing.assert_array_equal(simulated_kernel(snippet, ending=RETURN_RESULT)[2](X, Y), [Y, X])


def test_a_gap_passes_between_the_cores():
    snippet = """
        me, partly, theirs = nl.program_id(0), empty(), empty()
        nisa.tensor_copy(partly[:, 0:8], a[:, 0:8])
        nisa.sendrecv(partly, theirs, 1 - me, 1 - me, 0)
        out = theirs[:, 0:{}]
    """
    np.testing.assert_array_equal(simulated_kernel(snippet.format(8))[2](X, Y), X[:, :8])
    with pytest.raises(SimulationError, match="never written"):
        simulated_kernel(snippet.format(9))[2](X, Y)


def test_a_transfer_takes_one_element_of_memory():
    result = simulated_kernel("out = a\nnisa.dma_copy(out[0, 0], y[2, 3])")(X, Y)
    assert result[0, 0] == Y[2, 3]


@pytest.mark.parametrize("lonely", [0, 1])
def test_unmatched_barrier_is_an_error_not_a_hang(lonely):
    snippet = f"out = a\nif nl.program_id(0) == {lonely}: nisa.core_barrier(x, (0, 1))"
    with pytest.raises(SimulationError, match=f"core {lonely} would wait forever"):
        simulated_kernel(snippet)[2](X, Y)


@pytest.mark.parametrize(
    ("loop", "complaint"),
    [
        ("nl.fori_loop(0, 2 + core, body)", "core 0 makes 2 trips and core 1 makes 3"),
        ("if core: nl.fori_loop(0, 2, body)", "core 0 never gets here"),
        ("nl.while_loop(nisa.register_alloc(core), stop)", "makes 0 trips and core 1 makes 1"),
    ],
)
def test_cores_must_follow_the_same_control_flow(loop, complaint):
    snippet = f"""
        out, core = a, nl.program_id(0)
        def body(_): nisa.tensor_copy(b, a)
        def stop(_): return nisa.register_alloc(0)
        {loop}
    """
    simulated_kernel(snippet)(X, Y)
    with pytest.raises(SimulationError, match=complaint):
        simulated_kernel(snippet)[2](X, Y)
