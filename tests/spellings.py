"""The workloads as other users spell them, at other shapes and in other types.

An input is described as `"dtype shape"`, at full size. Sizes marked `*` shrink for a quick run.
"""

import math

import torch
import torch.nn.functional as F

INF = math.inf
SPELLINGS = {}
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}
DTYPES |= {"i64": torch.int64, "i32": torch.int32, "i8": torch.int8, "bool": torch.bool}


def spelling(*inputs):
    def register(fn):
        SPELLINGS[fn.__name__] = fn, inputs
        return fn

    return register


def line(name, fn, *inputs):
    SPELLINGS[name] = fn, inputs


def described(text, full_size):
    """At full size the tensor is only planned for, so it is left empty."""
    name, *sizes = text.split()
    dtype, shape = DTYPES[name], [int(size.rstrip("*")) for size in sizes]
    if full_size:
        return torch.empty(shape, dtype=dtype)
    shape = [max(3, round(n**0.5)) if "*" in size else n for n, size in zip(shape, sizes)]
    if dtype == torch.bool:
        return torch.rand(shape) < 0.7
    return (
        torch.randn(shape).to(dtype)
        if dtype.is_floating_point
        else torch.randint(2, shape).to(dtype)
    )


# The best of each row

ROWS = "f32 4096* 2000"
line("sort_then_slice", lambda x: [y[:, :16] for y in x.sort(descending=True, stable=True)], ROWS)
line("argsort_then_slice", lambda x: x.argsort(dim=-1, stable=True)[..., :10], ROWS)
line("argsort_of_negation", lambda x: torch.argsort(-x, dim=1)[:, :5].contiguous(), ROWS)
line("argsort_suffix", lambda x: x.argsort(dim=1, stable=True)[:, -7:], ROWS)
line("argsort_suffix_reversed", lambda x: x.argsort(dim=1)[:, -7:].flip(1), ROWS)
line("argsort_reversed_prefix", lambda x: x.argsort(dim=1).flip(1)[:, :7], ROWS)
line("sort_then_narrow", lambda x: x.sort().values.narrow(1, 0, 12), ROWS)
line("sort_skipping_the_first", lambda x: x.sort().indices[:, 1:9], ROWS)
line("sort_of_some_rows", lambda x: x.sort().values[1:, :4], ROWS)
line("sort_cast_then_slice", lambda x: x.argsort().int()[:, :4], ROWS)
line("sort_down_columns", lambda x: x.sort(0, True).values[:6].mean(0), "f32 3000 1024*")
line("sort_of_a_vector", lambda x: x.argsort(descending=True)[:100], "f32 4000000*")
line("margin", lambda x: (lambda s: s[:, 0] - s[:, 1])(x.sort(descending=True).values), ROWS)
line("kthvalue", lambda x: x.kthvalue(5), ROWS)
line("kthvalue_from_the_top", lambda x: x.kthvalue(x.shape[1] - 4, keepdim=True).values, ROWS)
line("topk_of_everything", lambda x: x.flatten().topk(100), "f32 2000* 3000")
line("topk_down_columns", lambda x: x.topk(4, dim=0, largest=False), "f16 500 8192*")
line("topk_in_the_middle", lambda x: x.topk(3, dim=1).values.mean(1), "bf16 64* 300 768*")
line("topk_of_integers", lambda x: x.topk(8, sorted=False), "i64 2048* 999")
line("topk_of_doubles", lambda x: x.topk(300), "f64 16* 100000")
line("topk_by_magnitude", lambda x: x.gather(1, x.abs().topk(32).indices), ROWS)
line("take_along_dim", lambda x: torch.take_along_dim(x, x.abs().topk(8).indices, 1), ROWS)


@spelling("f32 4096* 1000", "i64 4096*")
def top5_accuracy(logits, labels):
    hits = logits.topk(5, 1, True, True)[1].t().eq(labels.view(1, -1))
    return hits[:1].reshape(-1).float().sum(), hits.reshape(-1).float().sum()


@spelling("f32 8* 80 128* 128*")
def detection_peaks(heat):
    scores, flat = heat.sigmoid().flatten(1).topk(100)
    height, width = heat.shape[2:]
    cell = flat % (height * width)
    return (
        scores,
        torch.div(flat, height * width, rounding_mode="trunc"),
        cell // width,
        cell % width,
    )


# Routers

GATE = "f32 16384* 64"
line("topk_then_softmax", lambda x: (lambda v, i: (v.softmax(-1), i))(*x.topk(2)), GATE)
line("switch_gate", lambda x: x.softmax(-1).max(-1), GATE)
line("one_hot_gate", lambda x: F.one_hot(x.argmax(-1), 64) * x.softmax(-1), GATE)
line("expert_load", lambda x: F.one_hot(x.topk(2).indices, 64).sum((0, 1)), GATE)


@spelling("bf16 8192* 2048", "bf16 128 2048")
def router_in_bfloat16(x, w):
    weights, experts = F.softmax(F.linear(x, w), dim=1, dtype=torch.float).topk(8, dim=-1)
    weights /= weights.sum(dim=-1, keepdim=True)
    return weights.to(x.dtype), experts


@spelling("f32 8* 512* 1024", "f32 1024 32", "f32 32")
def router_with_logits_returned(x, w, bias):
    logits = x @ w + bias
    top, experts = logits.topk(4)
    return logits, top.softmax(-1), experts.int()


@spelling(GATE)
def dense_gate(logits):
    top, experts = logits.topk(4)
    return torch.zeros_like(logits).scatter_(1, experts, top.softmax(-1))


@spelling("f32 8192* 256")
def masked_softmax_gate(logits):
    top, experts = logits.topk(16)
    return torch.full_like(logits, -INF).scatter(-1, experts, top).softmax(-1)


@spelling("f32 8192* 160")
def group_limited_gate(logits):
    scores = logits.softmax(-1)
    groups = scores.view(-1, 8, 20).max(-1).values
    keep = torch.zeros_like(groups).scatter_(1, groups.topk(3, sorted=False)[1], 1)
    keep = keep.unsqueeze(-1).expand(-1, 8, 20).reshape(-1, 160)
    return scores.masked_fill(~keep.bool(), 0.0).topk(6, sorted=False)


@spelling("bf16 4096* 1024", "bf16 256 1024", "f32 256")
def grouped_router(x, w, bias):
    scores = F.linear(x.float(), w.float() / 32).sigmoid()
    biased = scores + bias
    groups = biased.unflatten(1, (8, 32)).topk(2)[0].sum(-1).topk(4)[1]
    drop = torch.ones(len(x), 8, dtype=torch.bool).scatter_(1, groups, False)
    experts = biased.masked_fill(drop.repeat_interleave(32, 1), -INF).topk(8)[1]
    weights = scores.gather(1, experts)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), experts


@spelling("f32 2048* 2 512")
def product_keys(scores):
    (first, i), (second, j) = scores[:, 0].topk(16), scores[:, 1].topk(16)
    best, place = (first[:, :, None] + second[:, None]).flatten(1).topk(16)
    return best.softmax(-1), (i[:, :, None] * 512 + j[:, None]).flatten(1).gather(1, place)


# Samplers

LOGITS = "f32 32* 50257"
line("threshold", lambda x: x.masked_fill(x < x.topk(40).values[..., -1:], -INF), LOGITS)
line("threshold_where", lambda x: torch.where(x < x.topk(40)[0][:, [-1]], -INF, x), LOGITS)
line("threshold_by_min", lambda x: x * (x >= x.topk(40)[0].min(1, keepdim=True)[0]), LOGITS)
line("threshold_by_kthvalue", lambda x: x > (-x).kthvalue(9, keepdim=True)[0].neg(), LOGITS)
line("mask_of_topk", lambda x: torch.zeros_like(x).scatter(1, x.topk(64)[1], 1.0) * x, LOGITS)
line("logprobs", lambda x: x.float().log_softmax(-1).topk(20), "bf16 32* 151936*")
line("probabilities", lambda x: (x / 0.7).softmax(-1).topk(50), "f32 1 128256*")
line("last_position", lambda x: x[:, -1].topk(50), "f16 8* 16* 32000")
line("min_p", lambda x: (lambda p: p * (p >= 0.1 * p.amax(-1, True)))(x.softmax(-1)), LOGITS)
line("gumbel", lambda x, u: (x - (-u.sigmoid().log()).log()).argmax(-1), LOGITS, LOGITS)
line("cross_entropy", F.cross_entropy, "f32 512* 32000*", "i64 512*")


@spelling(LOGITS)
def threshold_assigned(logits):
    logits = logits / 0.8
    logits[logits < torch.topk(logits, 200)[0][..., -1, None]] = -INF
    return F.softmax(logits, dim=-1)


@spelling(LOGITS)
def topk_scattered_back(logits):
    top, tokens = logits.topk(50)
    return torch.full_like(logits, -INF).scatter_(1, tokens, top)


@spelling(LOGITS)
def top_k_then_top_p(logits):
    top, tokens = logits.topk(50)
    remove = top.softmax(-1).cumsum(-1) > 0.9
    remove[..., 1:] = remove[..., :-1].clone()
    remove[..., 0] = False
    return top.masked_fill(remove, -INF).softmax(-1), tokens


@spelling(LOGITS, "f32 32* 50")
def sample_by_exponential_race(logits, noise):
    top, tokens = logits.topk(50)
    return tokens.gather(1, (top.softmax(-1) / noise.exp()).argmax(-1, keepdim=True))


@spelling(LOGITS, "bool 32* 50257")
def repetition_penalty(logits, seen):
    return torch.where(seen, torch.where(logits < 0, logits * 1.2, logits / 1.2), logits).topk(40)


@spelling("f32 8* 1024", "f32 32000* 1024")
def head_then_sample(hidden, weight):
    top, tokens = (F.linear(hidden, weight) / 30).topk(50)
    return top.softmax(-1), tokens


line("head_then_greedy", lambda h, w: (h @ w.T).argmax(-1), "f32 1 768", "f32 50257* 768")
line("head_logprobs", lambda h, w: (h @ w.T).log_softmax(-1).topk(5), "f32 64* 64", "f32 50257* 64")


@spelling("f32 40 32000*", "f32 40")
def beam_search_on_flat_beams(logits, running):
    vocabulary = logits.shape[-1]
    scores = F.log_softmax(logits, dim=-1) + running[:, None].expand_as(logits)
    best, flat = torch.topk(scores.view(8, 5 * vocabulary), 10, dim=1)
    return best, torch.div(flat, vocabulary, rounding_mode="floor"), flat % vocabulary


@spelling("f32 16* 4 32000*", "f32 16* 4")
def beam_search_in_two_steps(logits, running):
    top, tokens = logits.log_softmax(-1).topk(4)
    best, flat = (top + running[..., None]).flatten(1).topk(4)
    return best, tokens.flatten(1).gather(1, flat), flat // 4


# Search

SEARCH = "f32 128* 96", "f32 100000* 96"
line("einsum_search", lambda q, c: torch.einsum("qd,nd->qn", q, c).topk(10), *SEARCH)
line("transposed_search", lambda q, c: (c @ q.T).topk(5, dim=0), *SEARCH)
line("search_by_argsort", lambda q, c: (q @ c.T).argsort(1, True)[:, :10], *SEARCH)
line("cosine_search", lambda q, c: (F.normalize(q) @ F.normalize(c).T).topk(10), *SEARCH)
line(
    "scaled_search",
    lambda q, c: (q @ c.T / q.norm(dim=1)[:, None] / c.norm(dim=1)).topk(3),
    *SEARCH,
)
line("cdist_search", lambda q, c: torch.cdist(q, c).topk(10, largest=False), *SEARCH)
line("cdist_squared", lambda q, c: (-(torch.cdist(q, c) ** 2)).topk(10).indices, *SEARCH)
line("one_query", lambda q, c: (c @ q).topk(10), "f32 384", "f32 200000* 384")
line(
    "one_cosine",
    lambda q, c: F.cosine_similarity(q[None], c).topk(10),
    "f32 384",
    "f32 100000* 384",
)
line("half_search", lambda q, c: (q @ c.T).topk(100), "f16 64* 128", "f16 100000* 128")
line("int8_corpus", lambda q, c: (q @ c.float().T).topk(10), SEARCH[0], "i8 100000* 96")
line("labels", lambda q, c, y: y[(q @ c.T).topk(10).indices], *SEARCH, "i64 100000*")
line("neighbours", lambda q, c: c[(q @ c.T).topk(4).indices].mean(1), *SEARCH)
line(
    "hamming",
    lambda q, c: (q[:, None] != c).sum(-1).topk(5, largest=False),
    "bool 64* 64",
    "bool 50000* 64",
)


@spelling(*SEARCH)
def differences_written_out(queries, corpus):
    return ((queries[:, None] - corpus[None]) ** 2).sum(-1).topk(10, largest=False)


@spelling(*SEARCH)
def distances_by_addmm(queries, corpus):
    norms = queries.pow(2).sum(1, keepdim=True) + corpus.pow(2).sum(1)
    return (
        torch.addmm(norms, queries, corpus.t(), alpha=-2).clamp(min=0).sqrt().topk(5, largest=False)
    )


@spelling("f32 65536* 32", "f32 1024* 32")
def quantise_to_codebook(x, codes):
    distance = (x**2).sum(1, keepdim=True) + (codes**2).sum(1) - 2 * x @ codes.t()
    nearest = distance.argmin(1)
    return F.embedding(nearest, codes), nearest


@spelling("f32 8192* 64")
def neighbours_but_not_itself(x):
    return (x @ x.T).masked_fill(torch.eye(len(x), dtype=torch.bool), -INF).topk(8)


@spelling("f32 8192* 64")
def neighbours_with_diagonal_filled(x):
    return (x @ x.T).fill_diagonal_(-INF).topk(8)


@spelling("f32 16* 3 1024*")
def point_cloud_neighbours(x):
    inner = -2 * torch.matmul(x.transpose(2, 1), x)
    norms = torch.sum(x**2, dim=1, keepdim=True)
    return (-norms - inner - norms.transpose(2, 1)).topk(k=20, dim=-1)[1]


@spelling("f32 8* 2048* 3", "f32 8* 2000* 3")
def chamfer_distance(x, y):
    distance = (x[:, :, None] - y[:, None]).square().sum(-1)
    return distance.min(2)[0].mean(1) + distance.min(1)[0].mean(1)


@spelling("f32 4* 8 512* 64", "f32 4* 8 2048* 64")
def best_keys(queries, keys):
    scores = queries @ keys.mT / 8
    causal = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(16)
    top, places = scores.masked_fill(~causal, -INF).topk(16)
    return top.softmax(-1), places


# Maxima and pooling

HIDDEN = "f32 32* 256* 768", "i64 32* 256*"
line("max_of_everything", lambda x: x.abs().max(), "bf16 4096* 4096*")
line("range", lambda x: x.max() - x.min(), ROWS)
line("argmax_of_everything", lambda x: x.argmax(), ROWS)
line("max_twice", lambda x: x.max(3)[0].max(2)[0], "f32 64* 256* 28 28")
line("infinity_norm", lambda x: torch.linalg.vector_norm(x, INF, dim=0), ROWS)
line("additive_mask", lambda h, m: (h + (1 - m[..., None]) * -1e9).max(1).values, *HIDDEN)
line("mean_pool", lambda h, m: (h * m[..., None]).sum(1) / m.sum(1, True).clamp(min=1), *HIDDEN)
line("splade", lambda h, m: (torch.log1p(h.relu()) * m[..., None]).amax(1), *HIDDEN)
line("global_pool", lambda x: F.adaptive_max_pool2d(x, 1).flatten(1), "f32 32* 512* 14 14")
line("window_pool", lambda x: F.max_pool2d(x.relu(), 2), "f32 32* 64* 56 56")


@spelling(*HIDDEN)
def pool_by_assignment(hidden, mask):
    hidden = hidden.clone()
    hidden[mask.unsqueeze(-1).expand(hidden.size()).float() == 0] = -1e9
    return torch.max(hidden, 1)[0]


@spelling("f32 16* 64 2048*", "f32 512* 64 1", "f32 512*")
def pointnet_by_convolution(points, w, bias):
    return F.max_pool1d(F.conv1d(points, w, bias).relu(), points.shape[-1]).squeeze(-1)


@spelling("f32 16* 32 128", "f32 200* 180* 128")
def maxsim_for_many_queries(queries, documents):
    return torch.einsum("bqd,ntd->bnqt", queries, documents).max(-1).values.sum(-1)


@spelling("f16 1 32 128", "f16 1000* 180* 128")
def maxsim_then_rank(query, documents):
    return (documents @ query.mT).float().max(1).values.sum(-1).topk(10)


@spelling("f16 4096* 4096")
def quantise_groups(w):
    groups = w.float().reshape(-1, 128)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low).clamp(min=1e-5) / 15
    return ((groups - low) / step).round().clamp(0, 15).to(torch.uint8).view(w.shape), step, low


@spelling("f32 4096* 4096*")
def quantise_whole_tensor(x):
    step = x.abs().max() / 127
    return torch.clamp(torch.round(x / step), -128, 127).to(torch.int8), step


@spelling("f32 1024* 4096")
def two_of_four_sparsity(w):
    groups = w.view(-1, 4)
    keep = torch.zeros_like(groups, dtype=torch.bool).scatter(1, groups.abs().topk(2).indices, True)
    return (groups * keep).view_as(w)


@spelling("f32 512* 256", "f32 16384 256", "f32 16384 256")
def sparse_autoencoder(x, encoder, decoder):
    activations = F.linear(x, encoder).relu()
    top, latents = activations.topk(32)
    return torch.zeros_like(activations).scatter_(-1, latents, top) @ decoder


# Norms

NORMED = "bf16 8* 512* 2048", "bf16 8* 512* 2048", "bf16 2048"
line("rms_norm", lambda x, r, w: F.rms_norm(x + r, (2048,), w, 1e-6), *NORMED)
line("layer_norm", lambda x, r, w: F.layer_norm(x + r, (2048,), w, w), *NORMED)
line("gated", lambda x, r, w: F.silu(x) * r * w, *NORMED)
