"""Scatters, scans, norms, casts and mutation, on which a compiled function must behave as eager.

Each case is modelled on a public report. The programs are our own, not the reporters'.
"""

import torch
import torch.nn.functional as F

from tests.casekit import case
from tests.cases import INF, NAN, distinct, whole


def lanes(*values: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values several times over, so that each meets a full vector and a ragged end."""
    return torch.tensor(values, dtype=dtype).repeat(5)


def leaf(x: torch.Tensor) -> torch.Tensor:
    return x.requires_grad_()


def seeded(fn):
    """`fn` after a fixed seed, followed by one more draw that shows the generator's state."""

    def run(*args):
        torch.compiler.disable(lambda: torch.manual_seed(5))()
        return fn(*args), torch.compiler.disable(lambda: torch.rand(3))()

    return run


@case(exact=True)
def expert_outputs_summed_per_token():
    """Adding routed rows back into their tokens gave garbage (torch-spyre/torch-spyre#3638)."""

    def fn(base, owner, rows):
        spread = owner[:, None].expand_as(rows)
        return base.scatter_add(0, spread, rows), base.index_add(0, owner, rows)

    owner = torch.arange(6).repeat_interleave(3)
    return fn, [(whole(6, 20).half(), owner, whole(18, 20).half())]


@case(exact=True)
def single_bucket_read_after_its_scatter():
    """A lookup in a one-row scatter target saw it before the scatter (pytorch/pytorch#191571)."""

    def fn(x, bucket):
        totals = x.new_zeros(1, 6).scatter_add(0, bucket[:, None].expand(-1, 6), x)
        return totals[bucket] - x

    return fn, [(whole(11, 6), torch.zeros(11, dtype=torch.int64))]


@case(exact=True)
def writes_into_a_broadcast_tensor():
    """Out-of-place index writes on a stride-0 tensor hit every row (pytorch/pytorch#183986)."""

    def fn(row, at, new):
        x = row.expand(5, 7)
        return x.index_copy(0, at, new), x.index_fill(0, at, 9), x.index_put((at,), new[0, 0])

    return fn, [(whole(1, 7), torch.tensor([3, 1]), distinct(2, 7))]


@case(exact=True)
def int64_counts_become_offsets():
    """Counting tokens per expert with an int64 scatter was wrong (torch-spyre/torch-spyre#4395)."""

    def fn(experts):
        counts = torch.zeros(24, dtype=torch.int64).scatter_add(
            0, experts, torch.ones_like(experts)
        )
        return counts, counts.cumsum(0).int()

    return fn, [(torch.randint(24, (90,)),)]


@case(exact=True)
def scatter_index_smaller_than_its_target():
    """An index with axes of size 1 was broadcast over the target (apache/tvm#20182)."""

    def fn(x, at, new):
        return x.scatter(1, at, new), x.scatter_add(1, at, new), x.gather(1, at)

    return fn, [(distinct(2, 4, 3), torch.tensor([3, 0]).view(1, 2, 1), whole(2, 4, 3))]


@case()
def bfloat16_sums_into_one_bucket():
    """Many half-precision terms added at one index differ by device (pytorch/pytorch#156173)."""

    def fn(at, terms):
        return torch.zeros(4, dtype=terms.dtype).scatter_add(0, at, terms)

    return fn, [(torch.arange(1600) % 4, torch.ones(1600).bfloat16())]


@case(raises=True)
def embedding_rejects_a_negative_token():
    """A negative token counted from the end of the table (pytorch/pytorch#183608)."""

    def fn(table, tokens):
        return F.embedding(tokens, table).amax(-1)

    return fn, [(whole(6, 10), torch.tensor([[1, -3, 5]]))]


@case(grad=True)
def ignored_rows_hide_their_infinities():
    """Rows with ignored labels were read, and leaked into the loss (pytorch/pytorch#192685)."""

    def fn(scores, labels, weight):
        each = F.nll_loss(scores, labels, weight, ignore_index=99, reduction="none")
        return each, F.nll_loss(scores, labels, weight, ignore_index=99)

    scores = torch.randn(5, 6)
    scores[1], scores[3] = -INF, NAN
    weight = torch.rand(6) + 0.5
    return fn, [(leaf(scores), torch.tensor([4, 99, 0, 99, 2]), weight)]


@case(exact=True)
def padding_around_one_element():
    """A one-element tensor was padded with itself (pytorch/pytorch#144462)."""

    def fn(x):
        return F.pad(x, (3, 5), value=-2.0), F.pad(x, (0, 1, 1, 0), value=0.5).amax(-1)

    return fn, [(torch.full((1, 1, 1), 7.0),)]


@case(exact=True)
def cropping_pad_before_a_product():
    """A negative pad in front of a matmul crashed the compiler (pytorch/pytorch#194558)."""

    def fn(x, w):
        return F.pad(x + 1, (0, -4)) @ w, F.pad(x, (-6, 2)) @ w

    return fn, [(whole(3, 13), whole(9, 5))]


@case(exact=True)
def offsets_from_one_long_mask():
    """A pad fused into a split sum lost its leading zero (pytorch/pytorch#189895)."""

    def fn(mask):
        return F.pad(mask.sum(1, dtype=torch.int32).cumsum(0, dtype=torch.int32), (1, 0))

    return fn, [(torch.rand(rows, 40_000) < 0.7,) for rows in (1, 3)]


@case(exact=True)
def unsigned_negation_through_cat():
    """uint8 lost its wrap-around between abs, cat and sum (pytorch/pytorch#187018)."""

    def fn(x):
        flipped = x.abs().neg()
        return torch.cat([flipped, x]).sum(), torch.cat([flipped, x.float()]).amax()

    return fn, [(lanes(130, 255, 1, 0, 77, dtype=torch.uint8),)]


@case(exact=True)
def running_sum_of_constants_keeps_its_dtype():
    """cumsum of a constant ignored its dtype argument (pytorch/pytorch#189518)."""

    def fn(x):
        on = torch.ones(3, 9, dtype=torch.bool)
        return (
            on.cumsum(1, dtype=torch.float16) * x,
            on.cumsum(0),
            torch.full((9,), 2.7).cumsum(0, dtype=torch.int32),
        )

    return fn, [(whole(3, 9).half(),)]


@case(exact=True)
def running_sum_from_the_back():
    """A reversed running sum could not be imported (apache/tvm#18135)."""

    def fn(x):
        return x.flip(1).cumsum(1).flip(1) - x

    return fn, [(whole(3, 21, 2),)]


@case(exact=True)
def descending_sort_of_few_distinct_integers():
    """A sort with unspecified stability ordered ties unlike eager (pytorch/pytorch#174459)."""

    def fn(x):
        loose = x.sort(descending=True)  # eager leaves the order of its ties open
        firm = x.sort(descending=True, stable=True), x.argsort(dim=0, stable=True)
        return loose.values, x.gather(1, loose.indices), firm, x.argsort(stable=True)[:, -3:] + 0

    return fn, [(torch.randint(3, (7, 19)),)]


@case(exact=True)
def nucleus_that_ends_exactly_at_p():
    """Top-p kept a token too many when a running sum equalled p (BlinkDL/ChatRWKV#170)."""

    def fn(probabilities, p):
        ranked, tokens = probabilities.sort(descending=True)
        keep = ranked.cumsum(-1) - ranked < p
        return torch.zeros_like(keep).scatter(1, tokens, keep), (
            ranked.cumsum(-1) > p
        ).int().argmax(-1)

    row = torch.tensor([32, 16, 8, 4, 2, 1, 1, 0, 0, 0, 0]) / 64
    rows = torch.stack([row[torch.randperm(11)] for _ in range(3)])
    return fn, [(rows, torch.tensor([[0.75], [1.0], [0.5]]))]


@case(exact=True)
def bfloat16_sigmoid_decides_the_experts():
    """Unrounded bfloat16 sigmoids picked other experts (flagos-ai/FlagGems#4610)."""

    def fn(logits, bias):
        return (logits.sigmoid() + bias).topk(6).indices

    return fn, [((torch.randn(40, 64) * 3).bfloat16(), (torch.randn(64) / 20).bfloat16())]


@case()
def layer_norm_of_rows_near_the_float_limit():
    """Layer norm of huge equal values became NaN (pytorch/pytorch#173793)."""

    def fn(x, weight, bias):
        return F.layer_norm(x, (64,), weight, bias)

    return fn, [(torch.full((2, 64), 2.0**125), torch.rand(64), torch.rand(64))]


@case()
def norms_of_rows_far_from_zero():
    """A one-pass variance vanished when the mean dwarfed the spread (pytorch/pytorch#40302)."""

    def fn(x):
        return (
            F.layer_norm(x, (512,)).square().mean(-1),
            F.group_norm(x, 2).square().mean(-1),
            x.var(-1),
        )

    return fn, [(torch.randn(2, 4, 512) * 0.05 + 60,)]


@case()
def layer_norm_of_a_constant_row():
    """Rounding in the mean, scaled by 1/sqrt(eps), shows in flat rows (tracel-ai/burn#5607)."""

    def fn(x):
        return F.layer_norm(x, (768,), eps=1e-12) + 1

    return fn, [(torch.tensor([[0.1], [3.3], [100.7]]).repeat(1, 768),)]


@case()
def layer_norm_of_an_infinite_constant():
    """Constant folding of -inf into a norm crashed the compiler (pytorch/pytorch#190417)."""

    def fn(x):
        return F.layer_norm(torch.zeros(3, 1).log(), (1,)), F.layer_norm(x, (1,))

    return fn, [(whole(3, 1),)]


@case()
def norm_over_one_element_or_no_axes():
    """A norm over an axis of size 1 kept that axis (pytorch/pytorch#182181)."""

    def fn(x):
        return (
            x.norm(dim=-1),
            torch.linalg.vector_norm(x, dim=[]),
            torch.linalg.vector_norm(x, 1, 2),
        )

    return fn, [(torch.randn(4, 6, 1),)]


@case(raises=True)
def layer_norm_rejects_a_narrower_weight():
    """A norm with mismatched dtypes ran only when compiled (pytorch/pytorch#151478)."""

    def fn(x, weight):
        return F.layer_norm(x, (8,), weight, weight)

    return fn, [(whole(3, 8), torch.ones(8).bfloat16())]


@case()
def mean_of_millions_of_terms():
    """A serial float32 accumulator stalled on a large input (pytorch/pytorch#154703)."""

    def fn(x):
        many = x.expand(300, -1)
        return many.mean(), (many * many).sum()

    return fn, [(torch.rand(1, 10_000) * 0.01 + 0.1,)]


@case(exact=True)
def sum_taken_in_booleans():
    """A half-precision sum with dtype=bool failed to build (pytorch/pytorch#197106)."""

    def fn(x):
        return x.sum(dtype=torch.bool), x.sum(1, dtype=torch.bool), x.sum(1, dtype=torch.int8)

    x = whole(4, 40, bound=60).half()
    x[1], x[2, :20], x[2, 20:] = 0, 1, -1
    return fn, [(x,)]


@case()
def softplus_with_other_slopes_and_thresholds():
    """softplus left its curve one step early, at the threshold (tenstorrent/tt-metal#54108)."""

    def fn(x):
        return F.softplus(x, 2, 1), F.softplus(x, 0.5), F.softplus(x, -3), F.softplus(x, 1, 200)

    return fn, [(lanes(0.5, -0.5, 0.0, 19.0, 41.0, 90.0, -90.0, INF, -INF, NAN),)]


@case()
def elu_keeps_tiny_negative_inputs():
    """elu of a tiny negative number became exactly zero (pytorch/pytorch#189801)."""

    def fn(x):
        return F.elu(x, 0.7) / x, x.expm1() / x, x.log1p() / x, x.tanh() / x

    return fn, [(lanes(-1e-6, -1e-9, -1e-17, -1e-29, -3e-37, 1e-12),)]


@case(exact=True)
def subnormal_numbers_survive():
    """Compiling switched subnormal numbers off for the process (pytorch/pytorch#135758)."""

    def fn(x):
        return x * 0.5, (x * 0.25).topk(3), x > 0

    return fn, [(distinct(3, 20) * 2.0**-140,)]


@case(exact=True)
def half_cosine_is_rounded_before_floor():
    """floor saw a cosine that had not been rounded to float16 (pytorch/pytorch#145466)."""

    def fn(x):
        return x.cos().floor(), (x * 400).tanh().trunc()

    return fn, [(lanes(0.001, -0.004, 0.012, 0.0, 0.5, 3.14).half(),)]


@case(exact=True)
def exact_quotients_truncate_to_themselves():
    """An approximate reciprocal pushed exact quotients down (pytorch/pytorch#184408)."""

    def fn(count, size):
        total = count * size
        return (total / size).trunc(), (total / 41).floor(), (total / size).long()

    return fn, [(torch.arange(1.0, 83).view(-1, 1), torch.tensor([3.0, 7, 33, 37, 41, 47, 55, 61]))]


@case(exact=True, native=False)
def smallest_integer_divided():
    """Dividing the most negative int32 gave -1 (tenstorrent/tt-metal#51476)."""

    def fn(x):
        towards_zero = torch.div(x, 3_000_000, rounding_mode="trunc")
        return towards_zero, x // 7, x % 7, x // (2**31 - 1), x % (2**31 - 1)

    return fn, [(lanes(-(2**31), 1 - 2**31, 2**31 - 1, -7, -1, 0, 6, dtype=torch.int32),)]


@case(exact=True, native=False)
def int32_overflow_wraps_before_widening():
    """Signed overflow was optimised away in C++ (pytorch/pytorch#191132)."""

    def fn(x):
        return (x * 3 + 5).long(), x + 1 > x, x.abs().long(), (-x).long(), (x * 2) // 2

    return fn, [(lanes(2**31 - 1, -(2**31), 2**30, 12345, dtype=torch.int32),)]


@case(exact=True)
def any_of_uint8_stays_uint8():
    """any() of uint8 returned bool, which changed later arithmetic (pytorch/pytorch#198081)."""

    def fn(x):
        return x.any() * 250 + 10, x.any(1), x.all(0) + 255

    return fn, [(torch.tensor([[0, 2, 128], [0, 0, 0], [0, 64, 1]], dtype=torch.uint8),)]


@case(exact=True)
def float16_round_trip_is_kept():
    """A cast to float16 and back was removed (pytorch/pytorch#185337)."""

    def fn(x):
        rounded = x.half().float()
        return rounded, rounded.amax(0), (x * 9000).half().float()

    return fn, [((distinct(6, 7) / 3).T,)]


@case(exact=True)
def negative_floats_cast_to_bytes():
    """Negative floats cast to uint8 wrapped in eager alone (pytorch/pytorch#131910)."""

    def fn(x):
        return x.byte()

    return fn, [(lanes(-1.0, -2.5, -0.5, -100.0, 300.0, 256.0),)]


@case(exact=True)
def range_that_counts_down_in_floats():
    """A range with a whole float step came back as int64 (pytorch/pytorch#92676)."""

    def fn(x):
        return torch.arange(9, -9, -1.0) * x, torch.arange(17, -19, -2) * x, torch.arange(17.5) + x

    return fn, [(whole(18, dtype=torch.int32),)]


@case()
def sum_of_a_float16_range():
    """Summing a float16 range failed to build (pytorch/pytorch#147279)."""

    def fn(x):
        steps = torch.arange(200, 900, dtype=torch.float16)
        return steps.sum(), (steps * x).mean()

    return fn, [(torch.rand(700).half(),)]


@case(grad=True, dynamic=True)
def residual_blocks_in_a_wider_buffer():
    """Backward through a dynamic buffer of n + 1 rows failed (pytorch/pytorch#183696)."""

    def fn(x, w):
        wide = x.new_zeros(x.shape[0], x.shape[1] + 1, 8)
        wide[:, 1:] = x
        for _ in range(2):
            wide = wide + F.rms_norm(wide, (8,), eps=0.1) @ w
        return wide

    return fn, [
        (leaf(torch.randn(b, n, 8)), leaf(torch.randn(8, 8) / 4)) for b, n in ((2, 5), (3, 7))
    ]


@case(exact=True)
def differences_of_changing_length():
    """diff broke on the second shape that it saw (pytorch/pytorch#116493)."""

    def fn(x):
        return x.diff(dim=1).amax(1), x.diff(n=2, dim=1, prepend=x[:, :1])

    return fn, [(distinct(3, n),) for n in (5, 8, 300, 2)]


@case(exact=True)
def scatter_result_outlives_its_input():
    """A functional scatter reused an input that was then zeroed (pytorch/pytorch#198094)."""

    def fn(x, rows):
        patched, same = x.slice_scatter(rows, 0, 1, 3), x.diagonal_scatter(x.diagonal())
        x.zero_()
        return patched, same

    return fn, [(distinct(4, 4), whole(2, 4))]


@case(exact=True)
def cache_written_through_a_flat_view():
    """A small write through a view copied the whole cache twice (pytorch/pytorch#184542)."""

    def fn(cache, slots, new):
        cache.view(-1, 8).index_copy_(0, slots, new)
        return cache[1].amax(-1)

    return fn, [(whole(3, 16, 8), torch.tensor([17, 40]), distinct(2, 8))]


@case(exact=True)
def slices_that_start_before_the_tensor():
    """Slices reaching past both ends changed a neighbouring sum (pytorch/pytorch#113015)."""

    def fn(x):
        stepped = x[-500 : 2**63 - 1 : 7]
        return stepped.sum(0), torch.maximum(x[-45:-44], -stepped)

    return fn, [(distinct(45, 3),)]


@case(grad=True)
def dropouts_on_independent_branches():
    """Scheduling for memory reordered two dropouts (pytorch/pytorch#192635)."""

    def fn(large, small):
        return F.dropout(large * 2, 0.5).sum(0) + F.dropout(small + 1, 0.25)

    return seeded(fn), [(leaf(torch.randn(40, 9)), leaf(torch.randn(9)))]


@case(grad=True)
def norm_and_gate_under_autocast():
    """A bfloat16 norm feeding gated products drifted from eager (pytorch/pytorch#168126)."""

    def fn(x, w, scale):
        with torch.autocast("cpu", torch.bfloat16):
            normed = F.layer_norm(x @ w, (16,), scale)
            return torch.cat([normed.sigmoid(), x], -1).bfloat16()

    return fn, [(whole(5, 16), whole(16, 16), leaf(torch.ones(16).bfloat16()))]


@case(grad=True, exact=True)
def gradients_at_the_corners_of_clamps():
    """clamp and its relatives disagree about gradients at their bounds (pytorch/pytorch#184574)."""

    def fn(a, b, c, d, e):
        return a.clamp(0, 3), F.hardtanh(b, -3, 3), c.relu(), d.abs(), F.leaky_relu(e, 0.5)

    return fn, [tuple(leaf(lanes(-3.0, 0.0, -0.0, 3.0, 1.0, 6.0)) for _ in range(5))]


@case(grad=True)
def column_accumulated_twice():
    """Two in-place adds into one column gave half the gradient (pytorch/pytorch#136662)."""

    def fn(x):
        total = torch.zeros_like(x)
        for _ in range(2):
            total[:, 1] += x[:, 3].abs()
        return total.sum()

    return fn, [(leaf(distinct(3, 5)),)]
