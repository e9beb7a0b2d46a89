"""The topk routine on tiles, against a stable sort."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from accel_backend.nki.inspection import TensorSpec, inspect
from accel_backend.nki.simulator.modules import load_source
from lowering.printing.library import definitions
from lowering.targets.nki import library

IMPORTS = "import nki\nimport nki.isa as nisa\nimport nki.language as nl\n"
KERNELS = '''

def loaded(x):
    tile = nl.ndarray(x.shape, x.dtype, nl.sbuf)
    nisa.dma_copy(tile, x)
    return tile

def stored(tile):
    result = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nisa.dma_copy(result, tile)
    return result

@nki.jit
def whole(x, k, largest):
    values, indices = topk(loaded(x), k, largest)
    return stored(values), stored(indices)

@nki.jit
def streamed(x, k, largest, width, first_index):
    """Merges chunks in a rolled loop, as if `first_index` columns came before them."""
    rows = x.shape[0]
    values, indices = nl.ndarray((rows, k), x.dtype), nl.ndarray((rows, k), nl.uint32)
    seen = nl.ndarray((rows, 1), nl.int32)
    start_topk(values, indices, seen, largest)
    nisa.memset(seen, first_index)

    def merge(start):
        merge_topk(values, indices, seen, loaded(x[:, nl.ds(start, width)]), largest)

    nl.fori_loop(0, x.shape[1], merge, step=width)
    return stored(values), stored(indices)

@nki.jit
def tiled(x, k, exact):
    """With `exact` off, a bare scan, which mishandles ties, NaN and -inf."""
    for start in range(0, x.shape[0], 128):
        tile = loaded(x[start : start + 128])
        if exact:
            values, indices = topk(tile, k)
        else:
            values = nl.ndarray((128, k), x.dtype, nl.sbuf)
            indices = nl.ndarray((128, k), nl.uint32, nl.sbuf)
            for rank in range(0, k, 8):
                slots = nl.ds(rank, 8)
                nisa.max8(values[:, slots], tile)
                nisa.nc_match_replace8(tile, tile, values[:, slots], 0.0, indices[:, slots])
        results = stored(values), stored(indices)
    return results
'''
SOURCE = IMPORTS + definitions(library.__name__, "topk") + KERNELS

either_end = pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])


@pytest.fixture
def kernels(nki_runtime):
    return nki_runtime.load(SOURCE)


def awkward_rows(rows, width, dtype=np.float32):
    """Each row draws on a few special values, in proportions of its own, among ordinary ones."""
    limits, rng = ml_dtypes.finfo(dtype), np.random.default_rng(width)
    below_max = np.nextafter(limits.max, dtype(0))
    subnormal = limits.smallest_subnormal
    magnitudes = [
        np.nan,
        np.inf,
        limits.max,
        below_max,
        1,
        limits.tiny,
        2 * subnormal,
        subnormal,
        0,
    ]
    specials = np.concatenate([np.array(magnitudes, dtype), -np.array(magnitudes, dtype)])
    x = rng.standard_normal((rows, width)).astype(dtype)
    for row in x:
        chosen = rng.random(width) < rng.choice([3 / width, 20 / width, 0.5, 1])
        odds = rng.dirichlet(np.full(len(specials), rng.choice([0.05, 1])))
        row[chosen] = rng.choice(specials, chosen.sum(), p=odds)
    return x


def stable_order(x, k, largest):
    order = torch.from_numpy(x.astype(np.float64)).argsort(dim=1, descending=largest, stable=True)
    return order[:, :k].numpy()


def assert_is_topk(x, k, largest, values, indices):
    expected = stable_order(x, k, largest)
    np.testing.assert_array_equal(indices, expected)
    assert indices.dtype == np.uint32
    assert values.tobytes() == np.take_along_axis(x, expected, axis=1).tobytes()


@either_end
@pytest.mark.parametrize("chip", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize(
    ("width", "k"), [(1, 1), (7, 7), (8, 3), (9, 9), (16, 8), (24, 24), (50, 17), (300, 100)]
)
def test_equals_a_stable_sort(nki_runtime, kernels, width, k, largest):
    x = awkward_rows(128, width)
    assert_is_topk(x, k, largest, *nki_runtime.run(kernels.whole, x, k, largest))


@either_end
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int16, np.uint8])
def test_narrow_types(nki_runtime, kernels, dtype, largest):
    if np.issubdtype(dtype, np.integer):
        x = np.random.default_rng(0).integers(-5, 5, (64, 40)).astype(dtype)
    else:
        x = awkward_rows(64, 40, dtype)
    assert_is_topk(x, 20, largest, *nki_runtime.run(kernels.whole, x, 20, largest))


@either_end
@pytest.mark.parametrize(("width", "k"), [(2000, 20), (16384, 9), (16385, 13), (30000, 20)])
def test_long_rows(nki_runtime, kernels, width, k, largest):
    x = awkward_rows(12, width)
    x[0], x[1] = np.arange(width), -np.arange(width)
    assert_is_topk(x, k, largest, *nki_runtime.run(kernels.whole, x, k, largest))


@either_end
def test_neighbouring_floats_stay_apart(nki_runtime, kernels, largest):
    """Keys are scaled, which must not merge values on either side of any power of two."""
    powers = np.arange(2, 255, 2, dtype=np.uint32) << 23
    steps = np.random.default_rng(0).permutation(np.arange(-8, 8))
    x = (powers[:, None] + steps).astype(np.uint32).view(np.float32)
    assert_is_topk(x, 16, largest, *nki_runtime.run(kernels.whole, x, 16, largest))


def test_the_one_pair_that_ties(nki_runtime, kernels):
    tiny = np.finfo(np.float32).tiny
    x = np.array([[tiny, np.nextafter(tiny, np.float32(1))]])
    assert nki_runtime.run(kernels.whole, x, 2, True)[1].tolist() == [[0, 1]]


@either_end
def test_nans_of_any_payload_tie(nki_runtime, kernels, largest):
    x = np.array([[0x7F800000, 0x7F800001, 0xFFFFFFFF, 0, 0x7FC00000, 0xFF800001]], np.uint32)
    x = x.view(np.float32)
    with np.errstate(invalid="ignore"):
        assert_is_topk(x, 6, largest, *nki_runtime.run(kernels.whole, x, 6, largest))


@either_end
@pytest.mark.parametrize("chip", ["trn1", "trn2"])
def test_streaming_equals_a_sort_of_the_whole_row(nki_runtime, kernels, largest):
    x = awkward_rows(100, 96)
    assert_is_topk(x, 10, largest, *nki_runtime.run(kernels.streamed, x, 10, largest, 16, 0))


def test_streamed_indices_are_exact_past_float32(nki_runtime, kernels):
    x = np.arange(48, dtype=np.float32)[None]
    _, indices = nki_runtime.run(kernels.streamed, x, 3, True, 16, 2**30 + 1)
    assert indices.tolist() == [[2**30 + 48, 2**30 + 47, 2**30 + 46]]


@either_end
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_32_bit_integers(nki_runtime, kernels, dtype, largest):
    rng = np.random.default_rng(0)
    halves = rng.choice([0, 1, 2, 0x7FFF, 0x8000, 0xFFFE, 0xFFFF], (2, 64, 48))
    x = (halves[0] << 16 | halves[1]).astype(np.uint32).view(dtype)
    x[0] = np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    assert_is_topk(x, 11, largest, *nki_runtime.run(kernels.whole, x, 11, largest))
    assert_is_topk(x, 11, largest, *nki_runtime.run(kernels.streamed, x, 11, largest, 16, 0))


@pytest.mark.parametrize("k", [0, 9])
def test_refuses_a_k_outside_the_row(nki_runtime, kernels, k):
    with pytest.raises(AssertionError, match="between 1 and"):
        nki_runtime.run(kernels.whole, np.zeros((2, 8), np.float32), k, True)


@pytest.mark.parametrize(("width", "k"), [(256, 16), (1024, 16), (4096, 8), (16384, 64)])
def test_estimated_cost_of_exactness(width, k):
    kernel, x = load_source(SOURCE, "topk_kernels.py").tiled, TensorSpec((2048, width), "float32")
    exact, bare = (inspect(kernel, x, k, exact).estimated_seconds for exact in (True, False))
    assert exact <= 1.6 * bare


def test_pasted_source_holds_only_what_is_used():
    assert "def ordered_keys" in definitions(library.__name__, "merge_topk")
    assert "def topk(" not in definitions(library.__name__, "merge_topk")


def test_example(nki_runtime):
    path = Path(__file__).parents[2] / "examples" / "nki_tile_topk.py"
    x = np.random.default_rng(0).standard_normal((124, 16)).astype(np.float16)
    kernel = runpy.run_path(str(path))["best_of_each_row"]
    assert_is_topk(x, 4, True, *nki_runtime.run(kernel, x, 4))
