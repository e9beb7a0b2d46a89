"""What instructions, views and the `nl` wrappers compute, against NumPy."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
import torch

from accel_backend.nki.simulator.objects import NKIObject
from tests.nki.snippets import X, Y, kernel_source, simulated_kernel

COLUMN = Y[:, :1]
ROW, POSITION = np.indices(X.shape)
FLOAT32_MIN = np.finfo(np.float32).min


def row(*values, dtype="nl.float32"):
    """A snippet that makes `t`, a tile of one partition."""
    fills = [f"nisa.memset(t[:, {at}], {value})" for at, value in enumerate(values)]
    return "\n".join([f"t = empty((1, {len(values)}), {dtype})", *fills, ""])


INSTRUCTIONS = {
    "add": ("nisa.tensor_tensor(out, a, b, nl.add)", X + Y),
    "shapes may differ": ("nisa.tensor_tensor(out, a.reshape((8, 4, 4)), b, nl.less)", X < Y),
    "power": ("nisa.tensor_tensor(out, full(2.0), a, nl.power)", 2**X),
    "two scalar steps": (
        "nisa.tensor_scalar(out, a, nl.subtract, b[:, 0:1], True, nl.multiply, 3.0)",
        (COLUMN - X) * 3,
    ),
    "scalar then tensor": (
        "nisa.scalar_tensor_tensor(out, a, nl.multiply, 2.0, nl.subtract, b, reverse1=True)",
        Y - 2 * X,
    ),
    "scan": ("nisa.tensor_tensor_scan(out, full(1.0), a, 0.0, nl.multiply, nl.add)", X.cumsum(1)),
    "gaps that are dropped": (
        """
        t = empty()
        nisa.tensor_copy(t[:, 0:8], a[:, 0:8])
        nisa.tensor_tensor(t, t, b, nl.add)
        out = nl.exp(t)[:, 0:8]
        """,
        np.exp(X + Y)[:, :8],
    ),
    "mean and variance in pieces": (
        """
        stats, out = empty((8, 12)), empty((8, 2))
        nisa.bn_stats(stats[:, 0:6], a[:, 0:5])
        nisa.bn_stats(stats[:, 6:12], a[:, 5:16])
        nisa.bn_aggr(out, stats)
        """,
        np.stack([X.mean(1), X.var(1)], 1),
    ),
    "largest magnitude": (
        "out = empty((8, 1)); nisa.tensor_scalar_reduce(b, a, nl.abs, 0.0, nl.maximum, out)",
        np.abs(X).max(1, keepdims=True),
    ),
    "dynamic range": (
        "for i in nl.dynamic_range(16): nisa.dma_copy(out[:, nl.ds(i, 1)], y[:, nl.ds(i, 1)])",
        Y,
    ),
    "reciprocal": ("nisa.reciprocal(out, a)", 1 / X),
    "activation": ("nisa.activation(out, nl.exp, a, b[:, 0:1], 0.5)", np.exp(X / 2 + COLUMN)),
    "accumulators persist": (
        """
        out = empty((8, 1))
        nisa.activation(a, nl.square, a, None, 1.0, nl.add, None, nisa.reduce_cmd.reset_reduce)
        nisa.activation(b, nl.copy, b, None, 1.0, nl.add, out, nisa.reduce_cmd.reduce)
        """,
        (X * X + Y).sum(1, keepdims=True),
    ),
    "scalar with reduction": (
        """
        out = empty((8, 1))
        nisa.tensor_scalar_reduce(a, a, nl.add, 1.0, nl.maximum, out, reduce_res_negate=True)
        """,
        -(X + 1).max(1, keepdims=True),
    ),
    "reduce inner axes": (
        "out = empty((8, 2)); nisa.tensor_reduce(out, nl.minimum, a.reshape((8, 2, 2, 4)), (2, 3))",
        X.reshape(8, 2, 8).min(2),
    ),
    "reduce partitions": (
        "out = empty((1, 16)); nisa.tensor_partition_reduce(out, nl.add, a)",
        X.sum(0, keepdims=True),
    ),
    "iota": (
        "nisa.iota(out, [[10, 2], [-1, 8]], 5, 100)",
        5 + 100 * ROW + POSITION // 8 * 10 - POSITION % 8,
    ),
    "where": (
        """
        mask = empty(dtype=nl.uint8)
        nisa.tensor_tensor(mask, a, b, nl.greater)
        nisa.tensor_copy(out, b)
        nisa.tensor_copy_predicated(out, a, mask)
        """,
        np.maximum(X, Y),
    ),
    "select against a column": (
        """
        mask = empty(dtype=nl.uint8)
        nisa.tensor_scalar(mask, a, nl.greater, 0.0)
        nisa.select_reduce(out, mask, a, b[:, 0:1], reverse_pred=True)
        """,
        np.where(X > 0, COLUMN, X),
    ),
    "causal mask": (
        "nisa.affine_select(out, [[-1, 16]], 1, a, -9.0, nl.greater_equal)",
        np.where(ROW >= POSITION, X, -9),
    ),
    "range select": (
        """
        low, high = full(4.0, (8, 1)), full(9.0, (8, 1))
        nisa.range_select(
            out, a, nl.greater_equal, nl.less, low, high,
            range_start=2, on_false_value=-3.4028235e38,
        )
        """,
        np.where((POSITION >= 2) & (POSITION < 7), X, FLOAT32_MIN),
    ),
    "gather": (
        "i = empty(dtype=nl.uint32); nisa.iota(i, [[-1, 16]], 15); nisa.nc_n_gather(out, a, i)",
        X[:, ::-1],
    ),
    "local gather": (
        """
        data, index, out = empty((16, 16)), empty((16, 1), nl.uint16), empty((16, 16))
        nisa.iota(data, [[1, 16]], 0, 16)
        nisa.iota(index, [[0, 1]], 15, -1)
        nisa.local_gather(out, data, index)
        """,
        np.arange(256).reshape(16, 16)[:, ::-1],
    ),
    "shuffle": (
        "nisa.tensor_copy(out, b); nisa.nc_stream_shuffle(out, a, [255] + [3] * 31)",
        np.where(ROW == 0, Y, X[3]),
    ),
    "matmul accumulates unless told not to": (
        """
        p, out = empty((16, 16), buffer=nl.psum), empty((16, 16))
        nisa.nc_matmul(p, b, b)
        nisa.nc_matmul(p, a, b, accumulate=False)
        nisa.nc_matmul(p, a, a, accumulate=True)
        nisa.nc_matmul(p, b, a)
        nisa.tensor_copy(out, p)
        """,
        X.T @ Y + X.T @ X + Y.T @ X,
    ),
    "transpose": ("out = empty((16, 8)); nisa.nc_transpose(out, a)", X.T),
    "dma transpose": ("out = empty((16, 8)); nisa.dma_transpose(out, x)", X.T),
    "dma sum": ("nisa.dma_compute(out, [x, y], nl.add)", X + Y),
    "dma shifts partitions": ("out = empty((5, 16)); nisa.dma_copy(out, a[3:8])", X[3:]),
    "one row to all": ("nisa.dma_copy(out, x.ap([[0, 8], [1, 16]], 32))", X[[2] * 8]),
    "row gather skips bad rows": (
        """
        rows = empty((8, 1), nl.int32)
        nisa.iota(rows, [[0, 1]], 0, 2)
        nisa.tensor_copy(out, b)
        source = x.ap([[16, 8], [1, 16]], 0, vector_offset=rows)
        nisa.dma_copy(out, source, oob_mode=nisa.oob_mode.skip)
        """,
        np.concatenate([X[::2], Y[4:]]),
    ),
    "row scatter": (
        """
        rows, out = empty((8, 1), nl.int32), empty(buffer=nl.private_hbm)
        nisa.iota(rows, [[0, 1]], 7, -1)
        nisa.dma_copy(out.vector_select(0, rows), a)
        """,
        X[::-1],
    ),
}

TIES = (
    row(1.0, 0.0, 7.0, 2.0, 3.0, 7.0, 4.0, 5.0, -1.0, 7.0) + "v = empty((1, 8)); nisa.max8(v, t)\n"
)
INDICES = "out = empty((1, 8), nl.uint16)\n"
EXACT = {
    "max8 repeats ties": (TIES + "out = v", [7, 7, 7, 5, 4, 3, 2, 1]),
    "ties are found in order": (
        TIES + INDICES + "nisa.nc_find_index8(out, t, v)",
        [2, 5, 9, 7, 6, 4, 3, 0],
    ),
    "no match": (TIES + INDICES + "nisa.nc_find_index8(out, t, full(9.0, (1, 8)))", [0xFFFF] * 8),
    "ties are replaced in reverse": (
        row(1.0, 2.0, 3.0, 4.0, *[8.0] * 7)
        + INDICES
        + "v = full(8.0, (1, 8)); nisa.memset(v[:, 0], 3.0)\n"
        + "nisa.nc_match_replace8(t, t, v, 0.0, out)",
        [2, 10, 9, 8, 7, 6, 5, 4],
    ),
    "replacement": (
        TIES + "out = t; nisa.nc_match_replace8(t, t, v, -INF)",
        [-np.inf, 0, *[-np.inf] * 6, -1, -np.inf],
    ),
    "integers round to even and saturate": (
        row(0.5, 1.5, -2.5, 300.0, "-INF")
        + "out = empty((1, 5), nl.int8); nisa.tensor_copy(out, t)",
        [0, 2, -2, 127, -128],
    ),
    "vector arithmetic is float32": (
        row(2**24 + 1, dtype="nl.int32") + "out = t; nisa.tensor_scalar(t, t, nl.add, 0.0)",
        [2**24],
    ),
    "gpsimd arithmetic is exact": (
        row(2**24 + 1, dtype="nl.int32") + "out = t; nisa.tensor_tensor(t, t, t, nl.add)",
        [2**25 + 2],
    ),
    "right shift is logical": (
        row(-1, dtype="nl.int32") + "out = t; nisa.tensor_scalar(t, t, nl.right_shift, 28)",
        [15],
    ),
    "NaN compares unequal": (
        row("NAN", "INF") + "out = t; nisa.tensor_tensor(t, t, t, nl.not_equal)",
        [1, 0],
    ),
}

VIEWS = {
    "steps": ("out = a[2:6, 1::3]", X[2:6, 1::3]),
    "an int keeps the rank on chip": ("out = a[3, -1]", X[3:4, -1:]),
    "an int drops the axis in HBM": ("out = x[3]", X[3]),
    "ellipsis": ("out = a[..., nl.ds(4, 2)]", X[:, 4:6]),
    "permute": (
        "out = a.reshape_dim(1, (2, 8)).permute((0, 2, 1))",
        X.reshape(8, 2, 8).swapaxes(1, 2),
    ),
    "rearrange": (
        "out = a.rearrange(('p', ('h', 'w')), ('p', 'w', 'h'), {'h': 2})",
        X.reshape(8, 2, 8).swapaxes(1, 2),
    ),
    "broadcast": ("out = a.expand_dim(1).broadcast(1, 3)", np.stack([X] * 3, axis=1)),
    "flatten": ("out = x.reshape((2, 4, 16)).flatten_dims(1, 2)", X.reshape(2, 64)),
    "bit cast": ("out = a.view(nl.uint16)", X.view(np.uint16)),
    "run-time index": (
        "out = empty((1, 16)); nl.store(out, x.select(0, full(5, (1, 1), nl.int32)))",
        X[5:6],
    ),
    "rolled loop": (
        """
        out = full(0.0, (2, 16))
        def body(i):
            rows = empty((2, 16))
            nisa.dma_copy(rows, x[nl.ds(i, 2), :])
            nisa.tensor_tensor(out, out, rows, nl.add)
        nl.fori_loop(0, 8, body, step=2)
        """,
        X.reshape(4, 2, 16).sum(0),
    ),
    "while loop": (
        """
        left, out = full(3, (1, 1), nl.int32), a
        def body(condition):
            nisa.tensor_tensor(out, out, out, nl.add)
            nisa.tensor_scalar(left, left, nl.subtract, 1.0)
            nisa.register_load(condition, left)
            return condition
        nl.while_loop(nisa.register_alloc(1), body)
        """,
        8 * X,
    ),
}

WRAPPERS = {
    "load": ("out = nl.load(x, nl.bfloat16)", X.astype(ml_dtypes.bfloat16)),
    "load transposed": ("out = nl.load_transpose2d(x)", X.T),
    "broadcasting": ("out = nl.subtract(1.0, nl.multiply(a, b[:, 0:1]))", 1 - X * COLUMN),
    "broadcast a row": ("out = nl.broadcast_to(a[0:1], (40, 16))", X[[0] * 40]),
    "max": ("out = nl.max(a, axis=1, keepdims=True)", X.max(1, keepdims=True)),
    "mean": ("out = nl.mean(a, axis=1, keepdims=True)", X.mean(1, keepdims=True)),
    "softmax": ("out = nl.softmax(a)", np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    "where": ("out = nl.where(nl.less(a, b), a, b)", np.minimum(X, Y)),
    "matmul": ("out = nl.copy(nl.matmul(a, nl.transpose(b)))", X @ Y.T),
}

CASES = {**INSTRUCTIONS, **VIEWS, **{f"nl {name}": case for name, case in WRAPPERS.items()}}


def run(nki_runtime, snippet):
    return nki_runtime.run(nki_runtime.load(kernel_source(snippet)).kernel, X, Y)


@pytest.mark.parametrize(("snippet", "expected"), CASES.values(), ids=CASES)
def test_matches_numpy(nki_runtime, snippet, expected):
    actual = run(nki_runtime, snippet)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("snippet", "expected"), EXACT.values(), ids=EXACT)
def test_documented_corner(nki_runtime, snippet, expected):
    assert run(nki_runtime, snippet).tolist() == [expected]


@pytest.mark.parametrize("name", ["gelu", "silu", "softplus", "mish", "relu", "sigmoid", "tanh"])
def test_activation_matches_torch(nki_runtime, name):
    expected = getattr(torch.nn.functional, name)(torch.from_numpy(X))
    actual = run(nki_runtime, f"nisa.activation(out, nl.{name}, a)")
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("chip", ["trn3"])
def test_trn3_adds_exponential_and_lifts_matmul_limits(nki_runtime):
    snippet = """
        p, out = full(1.0, (16, 1024), buffer=nl.psum), empty((16, 1024))
        nisa.nc_matmul(p, full(0.5), full(0.5, (8, 1024)), accumulate=True)
        nisa.exponential(out, p, max_value=1.0)
    """
    np.testing.assert_allclose(run(nki_runtime, snippet), math.exp(2), rtol=1e-5)


def test_gpsimd_topk_treats_16_partitions_as_a_row(nki_runtime):
    snippet = """
        data, values = empty((16, 4), nl.bfloat16), empty((16, 16), nl.bfloat16)
        indices = empty((16, 16), nl.uint32)
        nisa.iota(data, [[16, 4]], 0, 1)
        nisa.topk(values, indices, data, 60)
        out = indices[:, 0:1]
    """
    assert sorted(run(nki_runtime, snippet).ravel()) == list(range(44, 60))


def test_tfloat32_keeps_ten_bits_of_mantissa():
    snippet = row(1 + 2**-10, 1 + 2**-11) + "out = nl.copy(t, nl.tfloat32)"
    assert simulated_kernel(snippet)(X, Y).tolist() == [[1 + 2**-10, 1]]


def test_tiles_placed_at_one_address_share_memory():
    snippet = """
        wide = nl.ndarray((8, 16), nl.float32, address=(0, 64))
        out = nl.ndarray((8, 8), nl.float32, address=(0, 96))
        nisa.tensor_copy(wide, a)
    """
    np.testing.assert_array_equal(simulated_kernel(snippet)(X, Y), X[:, 8:])


def test_a_new_psum_tensor_at_a_reused_address_starts_from_nothing():
    snippet = """
        for _ in range(2):
            p = nl.ndarray((16, 16), nl.float32, nl.psum, address=(0, 2048))
            nisa.nc_matmul(p, a, b)
            nisa.nc_matmul(p, a, b)
        out = nl.copy(p)
    """
    np.testing.assert_allclose(simulated_kernel(snippet)(X, Y), 2 * X.T @ Y, atol=1e-5)


def test_nonzero_with_count():
    snippet = row(0, 7, 0, 1) + "out = empty((1, 5), nl.int32); nisa.nonzero_with_count(out, t, 10)"
    assert simulated_kernel(snippet)(X, Y).tolist() == [[11, 13, -1, -1, 2]]


def test_habits_of_awss_library():
    snippet = """
        unused = a.ap([[16, 8], [1, 16]], offset=1)
        if x:
            nisa.dma_copy(out, x, dge_mode=3)
    """
    np.testing.assert_array_equal(simulated_kernel(snippet)(X, Y), X)


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, lambda cls: cls])
def test_objects_get_nkis_initialiser(decorate):
    @decorate
    class Tiling(NKIObject):
        rows: int
        columns: int
        depth: int = 4
        note = None

        def __post_init__(self):
            self.size = self.rows * self.depth

    tiling = Tiling(2, note="wide")
    assert (tiling.columns, tiling.note, tiling.size) == (None, "wide", 8)
