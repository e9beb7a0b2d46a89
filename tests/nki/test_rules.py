"""Each rule of the chip, broken. The error must name the snippet's last line, or one marked #!."""

import re
import textwrap

import pytest

from accel_backend.nki import SimulationError
from tests.nki.snippets import HEADER, X, Y, simulated_kernel

ALLOCATION = [
    ("at most 128 partitions", "nl.ndarray((129, 4), nl.float32)"),
    ("1 to 4 free axes", "nl.ndarray((128,), nl.float32)"),
    ("1 to 4 free axes", "nl.ndarray((1, 2, 2, 2, 2, 2), nl.float32)"),
    ("must be positive", "nl.ndarray((4, 0), nl.float32)"),
    ("must be a tuple", "nl.ndarray(4, nl.float32)"),
    ("must be an int", "nl.ndarray((4, 2.0), nl.float32)"),
    ("must be an object", "nl.ndarray((4, 4), nl.float32, 'sbuf')"),
    ("no type int64", "nl.ndarray((4, 4), 'int64')"),
    ("no type float64", "nl.ndarray((4, 4), float)"),
    ("only DMA reaches HBM", "nl.zeros((4, 4), nl.float32, nl.shared_hbm)"),
    ("SBUF overflows", "nl.ndarray((1, 53247), nl.float32)"),
    ("SBUF overflows", "nl.ndarray((1, 8), nl.float32, address=(0, 212980))"),
    ("PSUM overflows", "nl.ndarray((1, 4097), nl.float32, nl.psum)"),
    (
        "SBUF overflows: with this tile",
        """
        first = full(0.0, (1, 30000))
        second = nl.ndarray((1, 30000), nl.float32)  #!
        nisa.tensor_copy(second, first)
        """,
    ),
    (
        "PSUM overflows: with this tile",
        """
        tiles = []
        for _ in range(9):
            tiles.append(nl.zeros((8, 16), nl.float32, nl.psum))  #!
        for tile in tiles:
            nisa.tensor_copy(a, tile)
        """,
    ),
    (
        "SBUF overflows: with this tile",
        """
        kept = full(0.0, (1, 30000))
        def body(i):
            nisa.tensor_copy(a[0], kept[:, 0:16])
            nl.zeros((1, 30000), nl.float32)  #!
        nl.fori_loop(0, 1, body)
        """,
    ),
    ("legacy dialect", "nl.arange(4)"),
    ("not in NKI", "nisa.rsqrt(out, a)"),
]

HALF_FILLED = "nisa.memset(out[:, 0:8], 0.0)"
GAP_CARRIERS = [
    "nisa.tensor_copy(a, out)",
    "nisa.tensor_tensor(a, b, out, nl.less)",
    "nisa.tensor_scalar(a, out, nl.multiply, 0.0)",
    "nisa.scalar_tensor_tensor(a, b, nl.add, 1.0, nl.add, out)",
    "nisa.activation(a, nl.exp, out)",
    "nisa.reciprocal(a, out)",
    "nisa.dma_copy(a, out)",
    "nisa.tensor_copy_predicated(a, b, nl.copy(out, nl.uint8))",
    "nisa.tensor_copy_predicated(a, out, full(1, dtype=nl.uint8))",
    "nisa.nc_stream_shuffle(a, out, [0] * 32)",
    "t = empty((16, 8)); nisa.nc_transpose(t, out); nisa.nc_transpose(a, t)",
    "i = empty(dtype=nl.uint32); nisa.iota(i, [[1, 16]]); nisa.nc_n_gather(a, out, i)",
]
UNWRITTEN = [
    ("never written", "nisa.tensor_copy(a, out)"),
    ("element [0, 15]", "nisa.memset(out[:, 0:15], 0.0); nisa.dma_copy(x, out)"),
    *(("made from one", f"{HALF_FILLED}\n{step}\nnisa.dma_copy(x, a)") for step in GAP_CARRIERS),
    ("never written", f"{HALF_FILLED}\nnl.sum(out, 1)"),
    ("never written", f"{HALF_FILLED}\nnisa.activation_reduce(a, nl.exp, out, nl.add, b[:, 0])"),
    ("never written", "nisa.memset(out[:, 0:1].broadcast(1, 16), 0.0); nisa.dma_copy(x, out)"),
    ("never written", "nisa.dma_copy(a, empty(buffer=nl.hbm))"),
    ("never written", "nisa.nc_n_gather(a, out, full(0, dtype=nl.uint32))"),
    (
        "never written",
        "nisa.tensor_copy_predicated(out, a, full(0, dtype=nl.uint8)); nisa.tensor_copy(a, out)",
    ),
    ("register was never", "nisa.register_store(empty((1, 1), nl.int32), nisa.register_alloc())"),
]

VIEWS = [
    ("outside axis 1", "a[:, 8:17]"),
    ("is empty", "a[4:4]"),
    ("outside axis 0", "x[8]"),
    ("cannot be negative", "x[nl.ds(-4, 2)]"),
    ("step must be positive", "a[:, ::-1]"),
    ("too many", "a[0, 0, 0]"),
    ("has no axis", "a.slice(2, 0, 1)"),
    ("partition axis", "a.permute((1, 0))"),
    ("partition axis", "a[0].broadcast(0, 8)"),
    ("partition axis", "a.reshape((16, 8))"),
    ("partition axis", "a.flatten_dims(0, 1)"),
    ("not a permutation", "x.permute((0, 0))"),
    ("does not have size 1", "a.broadcast(1, 32)"),
    ("does not have size 1", "x.squeeze_dim(0)"),
    ("cannot be viewed", "x[:, 0:8].reshape((64,))"),
    ("do not name the axes", "x.rearrange(('p', 'f'), ('p', 'g'))"),
    ("contiguous run", "a[:, ::2].view(nl.uint8)"),
    ("partition stride, 16", "a.ap([[8, 8], [1, 8]], 0)"),
    ("outside the 16", "nl.copy(a.ap([[16, 8], [1, 16]], 1))"),
    ("leaves the tile's 8 partitions", "a.ap([[16, 9], [1, 16]], 0)"),
    ("outside the 128", "nl.load(x.ap([[16, 8], [-1, 2]], 0))"),
    ("cannot be assigned", "out[...] = a"),
    ("no Python operators", "a += b"),
    ("only one run-time offset", "i = full(0, (1, 1), nl.int32); x[nl.ds(i, 1), nl.ds(i, 1)]"),
    ("integer tile in SBUF", "x.select(0, a[0, 0])"),
    ("shape [1, 1]", "x.select(0, full(0, (2, 1), nl.int32))"),
    ("tensor in HBM", "a.vector_select(0, full(0, (8, 1), nl.int32))"),
    ("cannot be sliced", "x.vector_select(0, full(0, (8, 1), nl.int32))[0:4]"),
    ("index 8 is out of bounds", "nisa.dma_copy(a, x.vector_select(0, full(8, (8, 1), nl.int32)))"),
]

LOOPS = [
    ("Python cannot compute", "nl.fori_loop(0, 2, lambda i: i * 2)"),
    ("Python cannot compute", "nl.fori_loop(0, 2, lambda i: x[i : 4])"),
    ("read-only", "nl.fori_loop(0, 2, lambda i: nisa.register_move(i, 0))"),
    ("returns nothing", "nl.fori_loop(0, 2, lambda i: a)"),
    ("step must be positive", "nl.fori_loop(2, 0, print, step=-1)"),
    ("partition axis", "nl.fori_loop(0, 2, lambda i: a[nl.ds(i, 1)])"),
    ("out of bounds", "nl.fori_loop(0, 9, lambda i: nisa.dma_copy(a[0], x[nl.ds(i, 1)]))"),
    (
        "outlives the loop iteration",
        "kept = []; nl.fori_loop(0, 1, lambda i: kept.append(full(0.0))); nl.copy(kept[0])",
    ),
]

PARTITIONS_AND_SPACES = [
    ("multiple of 32, not at 4", "nisa.memset(a[4:8], 0.0)"),
    ("multiple of 64, not at 32", "nisa.memset(empty((128, 4))[32:65], 0.0)"),
    ("multiple of 128, not at 32", "nisa.memset(empty((128, 4))[32:128], 0.0)"),
    ("not at 16", "nisa.memset(nl.ndarray((8, 4), nl.float32, address=(16, 0)), 0.0)"),
    ("consecutive partitions", "nisa.memset(a[::2], 0.0)"),
    ("only DMA reaches HBM", "nisa.tensor_copy(out, x)"),
    ("DMA cannot reach PSUM", "nisa.dma_copy(empty(buffer=nl.psum), x)"),
    ("cannot reach PSUM", "nisa.iota(empty(buffer=nl.psum), [[1, 16]])"),
    ("can be in PSUM", "p = full(1.0, buffer=nl.psum); nisa.tensor_tensor(out, p, p, nl.add)"),
    ("over 65536 elements", "nisa.memset(empty((1, 65537), nl.uint8), 0)"),
    ("over 4096 elements", "nisa.memset(empty((1, 4097), nl.uint8, nl.psum), 0)"),
    ("fit in 16 bits", "nisa.memset(empty((1, 40000), nl.uint8)[:, ::32768], 0)"),
    (
        "at most 3 free axes",
        "nisa.reciprocal(out, a.reshape((8, 2, 2, 2, 2)).permute((0,4,3,2,1)))",
    ),
    ("expected a tensor", "nisa.tensor_tensor(out, a, 1.0, nl.add)"),
]

TRANSFERS = [
    ("number of elements", "nisa.dma_copy(out[:, 0:8], x)"),
    ("same type", "nisa.dma_copy(empty(dtype=nl.float16), x, dge_mode=nisa.dge_mode.hwdge)"),
    ("member of nisa.dge_mode", "nisa.dma_copy(out, x, dge_mode='none')"),
    ("priority needs trn3", "nisa.dma_copy(out, x, priority=1)"),
    ("transposed shape", "nisa.dma_transpose(out, x)"),
    ("axes must be", "nisa.dma_transpose(empty((16, 8)), x, axes=(0, 1))"),
    ("must be in SBUF", "nisa.dma_transpose(empty((16, 8), buffer=nl.hbm), x)"),
    ("2 or 4 bytes", "nisa.dma_transpose(empty((64, 8), nl.uint8), x.view(nl.uint8))"),
    ("hwdge wants", "nisa.dma_transpose(empty((16, 8)), x, dge_mode=nisa.dge_mode.hwdge)"),
    ("wait forever", "nisa.sendrecv(a, out, 1, 1, 0)"),
]

ARITHMETIC = [
    ("equal partitions and elements", "nisa.tensor_tensor(out, a, b[:, 0:1], nl.add)"),
    ("nl.divide is not among", "nisa.tensor_tensor(out, a, b, nl.divide)"),
    ("must come from nki.language", "nisa.tensor_tensor(out, a, b, max)"),
    ("runs on the gpsimd engine", "nisa.tensor_tensor(out, a, b, nl.power, nisa.engine.vector)"),
    ("integer tiles", "nisa.tensor_tensor(out, a, b, nl.bitwise_and)"),
    ("overflows int32", "i = full(2**30, dtype=nl.int32); nisa.tensor_tensor(i, i, i, nl.add)"),
    ("needs an int value", "nisa.memset(empty(dtype=nl.int32), 1.0)"),
    ("fit in 32 bits", "nisa.memset(empty(dtype=nl.int32), 2**32)"),
    ("must be float32", "nisa.tensor_scalar(out, a, nl.add, full(1.0, (8, 1), nl.float16))"),
    ("must have shape [8, 1]", "nisa.tensor_scalar(out, a, nl.add, b)"),
    ("cannot mix", "nisa.tensor_scalar(out, a, nl.add, 1, op1=nl.bitwise_or, operand1=1)"),
    ("needs an int operand", "i = a.view(nl.int32); nisa.tensor_scalar(i, i, nl.bitwise_or, 1.0)"),
    ("not on scalar", "nisa.tensor_scalar(out, a, nl.maximum, 0.0, engine=nisa.engine.scalar)"),
    ("not on gpsimd", "nisa.tensor_scalar(out, a, nl.add, 0.0, engine=nisa.engine.gpsimd)"),
    ("not among", "nisa.scalar_tensor_tensor(out, a, nl.bitwise_or, 1, nl.add, b)"),
    ("not among", "nisa.activation(out, nl.cos, a)"),
    ("not among", "nisa.activation(out, nl.exp, a, reduce_op=nl.maximum)"),
    ("log is valid on", "nisa.activation(out, nl.log, full(0.0))"),
    ("sqrt is valid on", "nisa.activation(out, nl.sqrt, full(0.0))"),
    ("rsqrt is valid on", "nisa.activation(out, nl.rsqrt, full(INF))"),
    ("reciprocal is valid on", "nisa.activation(out, nl.reciprocal, full(-1e13))"),
    ("sin is valid on", "nisa.activation(out, nl.sin, full(4.0))"),
    ("arctan is valid on", "nisa.activation(out, nl.arctan, full(2.0))"),
    ("needs trn3", "nisa.exponential(out, a)"),
    ("last free axes", "nisa.tensor_reduce(out[0], nl.add, a, 0)"),
    ("last free axes", "nisa.tensor_reduce(out[:, 0:4], nl.add, a.reshape((8, 4, 4)), 1)"),
    ("shape [8, 1]", "nisa.tensor_reduce(out, nl.add, a, 1)"),
    ("not among", "nisa.tensor_partition_reduce(out[0], nl.minimum, a)"),
    ("undefined here", "nisa.activation(out, nl.exp, a, reduce_cmd=nisa.reduce_cmd.reduce)"),
    (
        "undefined here",
        """
        nisa.tensor_scalar_reduce(out, a, nl.add, 0.0, nl.add)
        nisa.select_reduce(out, full(1, dtype=nl.uint8), a, 0.0)
        nisa.tensor_scalar_reduce(out, a, nl.add, 0.0, nl.add, reduce_cmd=nisa.reduce_cmd.reduce)
        """,
    ),
]

PSUM = "p = empty((16, 16), buffer=nl.psum); "
MATMUL = [
    ("dst must be in PSUM", "nisa.nc_matmul(empty((16, 16)), a, b)"),
    ("moving must be in SBUF", PSUM + "nisa.nc_matmul(p, a, full(1.0, buffer=nl.psum))"),
    ("contracted partition axis", PSUM + "nisa.nc_matmul(p, a, b[0:4])"),
    ("at most [128, 512]", PSUM + "nisa.nc_matmul(p, full(1.0, (8, 129)), b)"),
    ("at most [128, 512]", PSUM + "nisa.nc_matmul(p, a, full(1.0, (8, 513)))"),
    ("shape [16, 8]", PSUM + "nisa.nc_matmul(p, a, b[:, 0:8])"),
    ("not int32", PSUM + "nisa.nc_matmul(p, a.view(nl.int32), b)"),
    ("cannot be multiplied", PSUM + "nisa.nc_matmul(p, a, full(1.0, dtype=nl.bfloat16))"),
    ("dst must be float32", "nisa.nc_matmul(empty((16, 16), nl.bfloat16, nl.psum), a, b)"),
    ("never written", PSUM + "nisa.nc_matmul(p, a, b, accumulate=True)"),
    ("another matmul", PSUM + "nisa.memset(p, 0.0); nisa.nc_matmul(p, a, b, accumulate=True)"),
    ("does not fit", PSUM + "nisa.nc_matmul(p, a, b, tile_position=(0, 8), tile_size=(32, 32))"),
    ("float8 tiles", PSUM + "nisa.nc_matmul(p, a, b, perf_mode=nisa.matmul_perf_mode.double_row)"),
    ("at most 32 x 32", "nisa.nc_transpose(empty((33, 8)), full(1.0, (8, 33)))"),
    ("same type", "nisa.nc_transpose(empty((16, 8), nl.float16), a)"),
    ("dst must be in PSUM", "nisa.nc_transpose(empty((16, 8)), a, nisa.engine.tensor)"),
]

INDEX = "i = empty((8, 8), nl.uint32); "
TOPK = "v = full(1.0, (16, 8), nl.bfloat16); i = empty((16, 8), nl.uint32); "
SEARCH = [
    ("8 to 16,384", "nisa.max8(out[:, 0:8], a[:, 0:7])"),
    ("8 to 16,384", "nisa.max8(out[:, 0:8], full(0.0, (8, 16385)))"),
    ("2 free axes", "nisa.max8(out[:, 0:8], a.reshape((8, 2, 2, 4)))"),
    ("shape [8, 8]", "nisa.max8(out, a)"),
    ("uint16 or uint32", "nisa.nc_find_index8(out[:, 0:8], a, a[:, 0:8])"),
    ("has no match", INDEX + "nisa.nc_match_replace8(out, a, b[:, 0:8], 0.0, i)"),
    ("whether -0.0 matches", INDEX + "nisa.nc_find_index8(i, full(-0.0), full(0.0, (8, 8)))"),
    ("must be bfloat16", TOPK + "nisa.topk(v, i, full(1.0, (16, 8)), 64)"),
    ("8 <= n", TOPK + "nisa.topk(v, i, v, 4)"),
    ("multiple of 16", TOPK + "nisa.topk(v[0:8], i[0:8], v[0:8], 64)"),
]

NAN = [
    ("NaN in", "nisa.max8(out[:, 0:8], full(NAN))"),
    ("NaN in the data", INDEX + "nisa.nc_find_index8(i, full(NAN), a[:, 0:8])"),
    ("NaN in vals", "nisa.nc_match_replace8(out, a, full(NAN, (8, 8)), 0.0)"),
    ("NaN in", TOPK + "nisa.topk(v, i, full(NAN, (16, 8), nl.bfloat16), 64)"),
    ("NaN in maximum", "nisa.tensor_tensor(out, a, full(NAN), nl.maximum)"),
    ("NaN in minimum", "nisa.tensor_scalar(out, full(NAN), nl.minimum, 0.0)"),
    ("NaN in a reduction", "nisa.tensor_reduce(out[:, 0], nl.maximum, full(NAN), 1)"),
    ("NaN in a reduction", "nisa.tensor_scalar_reduce(out, a, nl.add, NAN, nl.minimum, b[:, 0])"),
    ("NaN to int32", "nisa.tensor_copy(empty(dtype=nl.int32), full(NAN))"),
]

MASK = "m = full(1, dtype=nl.uint8); "
SELECT_AND_GATHER = [
    ("predicate must be", "nisa.tensor_copy_predicated(out, a, b)"),
    ("same type", MASK + "nisa.tensor_copy_predicated(empty(dtype=nl.float16), a, m)"),
    ("predicate must be", "nisa.select_reduce(out, b.view(nl.uint32), a, 0.0)"),
    ("on_false must have shape [8, 1]", MASK + "nisa.select_reduce(out, m, a, b)"),
    ("on_true cannot be int32", MASK + "nisa.select_reduce(out, m, a.view(nl.int32), 0.0)"),
    (
        "on_false_value must be",
        "nisa.range_select(out, a, nl.less, nl.less, b[:, 0], b[:, 1], on_false_value=0.0)",
    ),
    ("product is 16", "nisa.iota(out, [[1, 8]])"),
    ("overflow int32", "nisa.iota(out, [[2**30, 16]])"),
    ("product is 16", "nisa.affine_select(out, [[1, 4]], 0, a, 0.0)"),
    ("must be uint32", "nisa.nc_n_gather(out, a, full(0, dtype=nl.int32))"),
    ("index 16 is outside", "nisa.nc_n_gather(out, a, full(16, dtype=nl.uint32))"),
    ("multiple of 16", "nisa.local_gather(out, a, full(0, (8, 1), nl.uint16))"),
    ("32 ints", "nisa.nc_stream_shuffle(out, a, [0] * 8)"),
    ("reads partition 9", "nisa.nc_stream_shuffle(out, a, [9] * 32)"),
]

TRN1 = [
    ("needs trn2", "nisa.tensor_copy(out, a, nisa.engine.scalar)"),
    ("constant bias needs trn2", "nisa.activation(out, nl.exp, a, bias=1.0)"),
    ("needs trn2", "nisa.range_select(out, a, nl.less, nl.less, b[:, 0], b[:, 1])"),
    ("needs trn2", "nisa.dma_transpose(empty((16, 8)), x)"),
    ("needs trn2", TOPK + "nisa.topk(v, i, v, 64)"),
    ("corrupts", "nisa.nc_transpose(empty((16, 8), buffer=nl.psum), full(INF))"),
    ("SBUF overflows", "nl.ndarray((1, 45057), nl.float32)"),
]

EVERYWHERE = [
    *ALLOCATION,
    *UNWRITTEN,
    *VIEWS,
    *LOOPS,
    *PARTITIONS_AND_SPACES,
    *TRANSFERS,
    *ARITHMETIC,
    *MATMUL,
    *SEARCH,
    *NAN,
    *SELECT_AND_GATHER,
]
CASES = [("trn2", *case) for case in EVERYWHERE] + [("trn1", *case) for case in TRN1]


@pytest.mark.parametrize(("chip", "reason", "snippet"), CASES, ids=[case[1] for case in CASES])
def test_broken_rule_is_refused_at_its_line(chip, reason, snippet):
    lines = textwrap.dedent(snippet).strip("\n").splitlines()
    culprit = next((at for at, line in enumerate(lines) if "#!" in line), len(lines) - 1)
    with pytest.raises(SimulationError, match=re.escape(reason)) as error:
        simulated_kernel(snippet, chip, ending="\n    return x")(X, Y)
    message = str(error.value)
    assert message.startswith(f"snippet.py:{len(HEADER.splitlines()) + culprit + 1}: ")
    assert message.endswith(lines[culprit].strip())
