"""A function for each way in which the CPU target can lay out its work.

The data are small whole numbers, so that products are exact and rows are full of ties. Each
builder passes its sizes through `n`, with which a test may disturb them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.casekit import StableTopk, difference
from tests.direct import capture, planned

INF, INT8 = torch.inf, torch.int8


@dataclass(frozen=True)
class Regime:
    build: Callable
    mark: str  # in the source, at the stated sizes
    exact: bool


REGIMES = {}


def regime(name, mark, fn, shapes, dtype=torch.float32, exact=True, make=None):
    def build(n=int):
        return fn, [(make or whole)(shape).to(dtype) for shape in shapes(n)]

    REGIMES[name] = Regime(build, mark, exact)


def whole(shape):
    return torch.randint(-4, 5, shape).float()


def awkward(shape):
    """Mostly different numbers, among which are NaN, infinities and zeros of both signs."""
    x = torch.randint(-500, 500, shape).float()
    for special in (torch.nan, -torch.nan, INF, -INF, 0.0, -0.0):
        x[torch.rand(shape) < 2 / x.shape[-1] ** 1.1] = special
    x[0] = -INF
    return x


def close(shape):
    """A few rows differ only in their last bits."""
    x = torch.randn(shape)
    x[::50] = 1 + x[::50] * 1e-6
    return x


def nucleus(x):
    ordered, order = x.sort(stable=True)
    return ordered.scatter(1, order, (ordered.softmax(1).cumsum(1) > 0.61803).float())


def ascending(shape):
    return awkward(shape).sort().values


def run(fn, tensors, exact=True, dynamic=False):
    """Checks the function against eager, with nothing left to it. Returns the kernels' source."""

    def listed(*args):
        results = fn(*args)
        return [results] if isinstance(results, torch.Tensor) else list(results)

    compiled = planned(capture(listed, tensors, dynamic), tensors, "cpu")
    assert compiled.plan.launches and not compiled.fallbacks, str(compiled)
    with StableTopk():
        want = listed(*tensors)
    fault = difference(compiled(*tensors), want, exact)
    assert not fault, f"{fault}\n{compiled}"
    return "\n".join(launch.program.source for launch in compiled.plan.launches)


def top(k, dim=-1, largest=True):
    def fn(x):
        values, positions = x.topk(k, dim, largest)
        return values, positions, (1 / values if x.is_floating_point() else values)  # shows -0.0

    return fn


for kind, make in {"awkward": awkward, "ascending": ascending}.items():
    regime(f"network_{kind}", "_of_lanes(", top(4), lambda n: [(n(70), n(21))], make=make)
    regime(f"row_{kind}", "_of_row(", top(33), lambda n: [(n(9), n(1003))], make=make)
    regime(f"pool_{kind}", "_pool_add(", top(5), lambda n: [(4, n(100_003))], make=make)
for kind, largest in {"largest": True, "smallest": False}.items():
    regime(
        f"{kind}_values",
        "_leaders_insert(",
        lambda x, largest=largest: 1 / x.topk(3, 1, largest).values,
        lambda n: [(n(700), 3 + n(3))],
        make=awkward,
    )
regime("packed", "_of_lanes(", top(7, largest=False), lambda n: [(n(300), n(61))], make=close)
regime("sort", "_sort(", lambda x: x.sort(stable=True), lambda n: [(n(3), n(777))], make=awkward)
regime("cutoff", "_at_weight(", nucleus, lambda n: [(n(3), n(777))])
regime("scans", "_along(", lambda x: (x.cumsum(1), *x.cummax(1)), lambda n: [(n(3), n(77))])
regime("radix", "_of_row(", top(700, largest=False), lambda n: [(2, n(5000))], make=awkward)
regime("pools", "_pools_add(", top(20, 0), lambda n: [(n(30_000), n(37))], make=awkward)
regime("row_f64", "_of_row(", top(40), lambda n: [(n(5), n(777))], torch.float64, make=awkward)
regime("row_i64", "_of_row(", top(300, largest=False), lambda n: [(2, n(9999))], torch.int64)
regime("row_f16", "_of_row(", top(40), lambda n: [(n(5), n(777))], torch.float16, make=awkward)
regime("best", "_best_fold(", lambda x: x.min(1), lambda n: [(n(5), n(3001))], make=awkward)
regime("best_down", "_best_add(", lambda x: x.max(0), lambda n: [(n(301), n(75))], make=awkward)
regime("split_topk", "_partial", top(9), lambda n: [(1, n(400_001))])
regime("split_amax", "_partial", lambda x: x.amax(0), lambda n: [(n(9001), n(40))], make=awkward)
regime(
    "streams_along", "IN_STREAMS(", lambda x: x.amax(1), lambda n: [(4, n(70_003))], make=awkward
)
regime("streams_of_sums", "IN_STREAMS(", lambda x: x.square().sum(), lambda n: [(n(300_007),)])
regime(
    "streams_down",
    "_block / 4",
    lambda x, rank: torch.where(rank > 0, x, -INF).amax(1),
    lambda n: [(6, rows := n(203), n(301)), (6, rows, 1)],
)
regime("streams_between", "states0[r0", lambda x: x.sum((0, 2)), lambda n: [(n(49), n(70), n(99))])
regime(
    "turned", "transpose_f32", lambda x, y: x.T + y, lambda n: [(a := n(150), b := n(99)), (b, a)]
)
regime(
    "turned_mask",
    "widened",
    lambda x, y: torch.where(x.T > 0, y, -y),
    lambda n: [(a := n(150), b := n(99)), (b, a)],
    torch.int16,
)
regime(
    "kept_exponentials",
    "kept",
    lambda x: x.softmax(-1),
    lambda n: [(n(37), n(300))],
    exact=False,
)


def product(name, mark, fn, shapes, dtype=torch.float32):
    def sized(n):
        sizes = {size: n(size) if size > 1 else 1 for shape in shapes for size in shape}
        return [tuple(sizes[size] for size in shape) for shape in shapes]

    regime(name, mark, fn, sized, dtype)


def grouped(x, weights, keys):
    return torch.bmm(x[:, None], weights[(keys[:, 0].long() + 4) % len(weights)].mT)


regime(
    "wide_table",
    "gather(",
    lambda table, x: (table[:, x.long() * 1500] * x).sum(-1),
    lambda n: [(n(22), 24_000), (n(300), 32)],
)
regime(
    "residual",
    "load_f32(out0",
    lambda x, y: (h := x + y, h - h.amax(1, keepdim=True)),
    lambda n: 2 * [(n(9), n(1003))],
)
regime("sums_in_turns", "two_sum_f32", lambda x: x.sum(1), lambda n: [(n(5), n(1003))])
regime("few_streams", "+ 170)", lambda x: x.amax(0), lambda n: [(9, n(40_001))], make=awkward)
regime(
    "moved_bfloat16",
    "store_rounded_bf16(",
    lambda x, y: (torch.cat([x * 0.3, y]), x * 0.7),
    lambda n: 2 * [(n(5), n(77))],
    torch.bfloat16,
    make=awkward,
)
regime(
    "counts_in_rows",
    "first_lanes(1)",
    lambda at: at.new_zeros(len(at), 50).scatter_add(1, at, at),
    lambda n: [(n(30), n(301))],
    torch.int64,
    make=lambda shape: torch.randint(50, shape),
)
regime(
    "turned_int64",
    "transpose_i64(",
    lambda x, y: torch.where(y.float() > 0, x.T << 40, y),
    lambda n: [(a := n(150), b := n(99)), (b, a)],
    torch.int64,
)
regime("bytes_out", "store_i8(", lambda x: ((x * 30).char(), x > 0), lambda n: [(n(5), n(77))])
product("linear", "transpose_f32(panel", F.linear, [(75, 130), (301, 130), (301,)])
product("copied_scalars", "scalars0", lambda a, b: a.T @ b, [(700, 130), (700, 203)])
product("deep", ".resumes", torch.mm, [(70, 40_001), (40_001, 67)])
product("few_columns", "thin_product.h", F.linear, [(2, 203), (1501, 203)])
product("few_columns_f16", "thin_product.h", F.linear, [(2, 203), (1501, 203)], torch.float16)
product("few_rows", ".panel = in", torch.mm, [(5, 130), (130, 2064)])
regime("few_rows_of_pages", ".panel = in", torch.mm, lambda n: [(n(19), 1024), (1024, 2048)])
regime("rows_of_pages", ".row_stride = 1024", F.linear, lambda n: [(n(11), 1024), (n(301), 1024)])
product("product_bf16", "multiply(", F.linear, [(75, 130), (101, 130)], torch.bfloat16)
product("product_f64", "multiply(", torch.bmm, [(3, 37, 50), (3, 50, 45)], torch.float64)
product("product_i64", "multiply(", torch.mm, [(37, 50), (50, 45)], torch.int64)
product("one_row", "thin_product.h", F.linear, [(1, 9001), (70, 9001)])
product("dealt_rows", "_block / 4", F.linear, [(1, 300), (1001, 300)])
product("dealt_rows_of_columns", "_block / 4", F.linear, [(2, 700), (1001, 700)])
regime(  # whole lines of bytes, but not whole stretches of the depth
    "one_row_of_bytes",
    "set_aside",
    lambda x, w: F.linear(x.float(), w.float()),
    lambda n: [(1, depth := 256 * n(43)), (n(256), depth)],
    INT8,
)
product("strips", ".column_stride = 300", torch.mm, [(500, 300), (300, 205)])
product(
    "bytes", "multiply(", lambda a, b: torch._int_mm(31 * a, b.T), [(75, 132), (101, 132)], INT8
)
product("search", "_add(", lambda q, c: (q @ c.T).topk(7), [(40, 16), (60_001, 16)])
product(
    "filtered",
    ".is_filtered",
    lambda q, c, rank: torch.where(rank > 1, q @ c.T, -torch.inf).topk(7),
    [(40, 16), (60_001, 16), (60_001,)],
)
product(
    "padded",
    ".kept = false",
    lambda q, d, rank: (d @ q.T).masked_fill(rank < 0, -9).amax(1),
    [(40, 2100), (5, 150, 2100), (5, 150, 1)],
)
product("search_split", "_partial", lambda q, c: (q @ c.T).topk(5), [(8, 32), (50_009, 32)])
product("neighbours", "_of_row(", lambda p: (p @ p.mT).topk(20), [(2, 500, 8)])
product("pooling", "max_f32_add", lambda x, w: (x @ w).amax(1), [(3, 500, 20), (20, 130)])
product(
    "both_ways",
    "multiply(",
    lambda a, b: (s := a @ b.mT).amax(1).sum(1) + s.amin(2).sum(1),
    [(5, 40, 24), (5, 150, 24)],
)
product(
    "flat_scores", "multiply(", lambda a, b: (a @ b).flatten(1).topk(6), [(9, 4, 33), (33, 900)]
)
product("grouped", "run_length(", grouped, [(150, 40), (9, 70, 40), (150, 1)])
