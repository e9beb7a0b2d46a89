"""The sorting network on rows in HBM, against a stable sort."""

import ml_dtypes
import numpy as np
import pytest
import torch

from lowering.printing.library import definitions
from lowering.targets.nki import library
from tests.nki.subset import check_subset
from tests.nki.test_topk import IMPORTS, awkward_rows, either_end

KERNEL = """

@nki.jit
def best(x, rows, n, k, words, largest, parts, width, group):
    values = nl.ndarray((rows * k * words,), x.dtype, nl.shared_hbm)
    positions = nl.ndarray((rows * k,), nl.int32, nl.shared_hbm)
    for first in range(0, rows, 128 // parts):
        results, places = (values, k, k, words), (positions, k, k, 1)
        data = (x, n, n, words)
        best_of_rows(results, places, data, new_counter(first), rows, largest, parts, width, group)
    return values, positions
"""
SOURCE = IMPORTS + definitions(library.__name__, "best_of_rows, new_counter") + KERNEL


def assert_sorts(runtime, x, k, largest, parts, width, group=1):
    rows, n = x.shape
    flat = x.view(np.int32).ravel() if x.dtype == np.int64 else x.ravel()
    sizes = (rows, n, k, flat.size // x.size, largest, parts, width, group)
    values, positions = runtime.run(runtime.load(SOURCE).best, flat, *sizes)
    keys = torch.from_numpy(x.astype(np.int64 if x.dtype.kind in "iu" else np.float64))
    order = keys.argsort(dim=1, descending=largest, stable=True)[:, :k].numpy()
    np.testing.assert_array_equal(positions.reshape(rows, k), order)
    got, want = values.view(x.dtype).reshape(rows, k), np.take_along_axis(x, order, axis=1)
    is_number = want == want
    assert got[is_number].tobytes() == want[is_number].tobytes()
    assert (got != got)[~is_number].all()


def test_it_is_in_nkis_subset():
    check_subset(SOURCE)


@either_end
@pytest.mark.parametrize(
    ("rows", "n", "k", "parts", "width", "group"),
    [
        pytest.param(20, 13, 13, 1, 16, 1, id="a row in a partition"),
        pytest.param(2, 250, 250, 128, 2, 1, id="a row over all partitions"),
        pytest.param(35, 70, 5, 4, 8, 1, id="several chunks and tiles"),
        pytest.param(9, 50, 41, 2, 8, 1, id="longer than a chunk"),
        pytest.param(9, 203, 8, 2, 8, 4, id="groups, the last one short"),
    ],
)
def test_equals_a_stable_sort(nki_runtime, rows, n, k, parts, width, group, largest):
    x = awkward_rows(rows, n)
    x[0, -1], x[1] = np.inf if largest else -np.inf, -np.inf if largest else np.nan
    assert_sorts(nki_runtime, x, k, largest, parts, width, group)


@either_end
@pytest.mark.parametrize("chip", ["trn1"])
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.int16, np.int32, np.int64]
)
def test_types(nki_runtime, dtype, largest):
    if np.issubdtype(dtype, np.integer):
        limits, rng = np.iinfo(dtype), np.random.default_rng(0)
        pool = [limits.min, limits.max, 0, 1, *rng.integers(limits.min, limits.max, 5, dtype)]
        x = rng.choice(np.array(pool, dtype), (9, 15))
    else:
        x = awkward_rows(9, 15, dtype)
    assert_sorts(nki_runtime, x, 15, largest, 2, 8)
