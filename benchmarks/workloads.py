"""Workloads that the speed targets are stated on, written as users write them.

Each builder takes a scale in (0, 1] that shrinks the batch-like sizes, so that the same
workload also fits a simulator, and returns the function and its inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

Built = tuple[Callable[..., object], tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    name: str
    group: str  # speed targets are stated by group
    build: Callable[[float], Built]


WORKLOADS: dict[str, Workload] = {}


def workload(
    group: str, table: dict[str, Workload] = WORKLOADS
) -> Callable[[Callable[[float], Built]], Callable[[float], Built]]:
    def register(build: Callable[[float], Built]) -> Callable[[float], Built]:
        table[build.__name__] = Workload(build.__name__, group, build)
        return build

    return register


def size(full: int, scale: float, least: int = 3) -> int:
    return max(least, round(full * scale))


@workload("topk")
def topk_rows(scale: float) -> Built:
    return (lambda x: torch.topk(x, 32)), (torch.randn(size(8192, scale), 1024),)


@workload("topk")
def topk_large_k(scale: float) -> Built:
    return (lambda x: torch.topk(x, 1024)), (
        torch.randn(size(64, scale), size(65536, scale, 2500)),
    )


@workload("topk")
def moe_gate(scale: float) -> Built:
    def fn(logits):
        weights, experts = logits.softmax(-1).topk(8)
        return weights / weights.sum(-1, keepdim=True), experts

    return fn, (torch.randn(size(16384, scale), 128),)


@workload("topk")
def moe_router(scale: float) -> Built:
    def fn(x, w):
        weights, experts = F.linear(x, w).softmax(-1).topk(8)
        return weights / weights.sum(-1, keepdim=True), experts

    return fn, (torch.randn(size(4096, scale), 1024), torch.randn(64, 1024) / 32)


@workload("topk")
def grouped_gate(scale: float) -> Built:
    def fn(logits, bias):
        scores = logits.sigmoid()
        biased = (scores + bias).view(-1, 8, 32)
        groups = biased.topk(2).values.sum(-1).topk(4).indices
        keep = torch.zeros_like(biased[..., 0]).scatter(1, groups, 1.0).bool()
        experts = biased.masked_fill(~keep[..., None], -torch.inf).flatten(1).topk(8).indices
        weights = scores.gather(1, experts)
        return 2.5 * weights / weights.sum(-1, keepdim=True), experts

    return fn, (torch.randn(size(8192, scale), 256), torch.randn(256) / 10)


@workload("topk")
def sampling(scale: float) -> Built:
    def fn(logits, temperature):
        top, tokens = (logits / temperature[:, None]).topk(50)
        return top.softmax(-1), tokens

    rows = size(64, scale)
    return fn, (torch.randn(rows, size(128256, scale, 20000)), torch.rand(rows) + 0.5)


@workload("topk")
def beam_step(scale: float) -> Built:
    def fn(logits, running):
        scores = (logits.log_softmax(-1) + running[..., None]).flatten(1)
        best, flat = scores.topk(8)
        return best, flat // logits.shape[-1], flat % logits.shape[-1]

    rows = size(16, scale)
    return fn, (torch.randn(rows, 4, size(50257, scale, 1001)), torch.randn(rows, 4))


@workload("topk")
def filtered_search(scale: float) -> Built:
    def fn(queries, corpus, allowed):
        return torch.where(allowed, queries @ corpus.T, -torch.inf).topk(10)

    n = size(200_000, scale, 700)
    return fn, (torch.randn(size(256, scale), 64), torch.randn(n, 64), torch.rand(n) > 0.3)


@workload("topk")
def knn_graph(scale: float) -> Built:
    def fn(points):
        norms = points.square().sum(-1, keepdim=True)
        distance = norms - 2 * points @ points.mT + norms.mT
        return distance.topk(20, largest=False)

    return fn, (torch.randn(size(8, scale, 2), size(2048, scale, 150), 16),)


@workload("amax")
def amax_all(scale: float) -> Built:
    return (lambda x: x.amax()), (torch.randn(size(4096, scale), 4096),)


@workload("amax")
def amax_dims(scale: float) -> Built:
    return (lambda x: x.amax((0, 2), keepdim=True)), (torch.randn(size(64, scale), 256, 1000),)


@workload("amax")
def masked_pool(scale: float) -> Built:
    def fn(hidden, mask):
        return torch.where(mask[..., None], hidden, -torch.inf).amax(1)

    rows = size(64, scale)
    return fn, (torch.randn(rows, 384, 768), torch.rand(rows, 384) > 0.2)


@workload("amax")
def greedy(scale: float) -> Built:
    def fn(logits, banned):
        return logits.masked_fill(banned, -torch.inf).max(-1)

    n = size(128256, scale, 20000)
    return fn, (torch.randn(size(64, scale), n), torch.rand(n) > 0.9)


@workload("amax")
def quantize_rows(scale: float) -> Built:
    def fn(x):
        x = x.float()
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        return (x / step).round().to(torch.int8), step

    return fn, (torch.randn(size(4096, scale), 4096).bfloat16(),)


@workload("amax")
def maxsim(scale: float) -> Built:
    def fn(query, docs, mask):
        scores = torch.einsum("qd,ntd->nqt", query, docs)
        return scores.masked_fill(~mask[:, None], -torch.inf).amax(-1).sum(-1)

    n = size(1000, scale)
    return fn, (torch.randn(32, 128), torch.randn(n, 180, 128), torch.rand(n, 180) > 0.1)


@workload("amax")
def pointnet_pool(scale: float) -> Built:
    def fn(points, w, b):
        return F.linear(points, w, b).relu().amax(1)

    points = torch.randn(size(32, scale, 2), size(1024, scale, 150), 64)
    return fn, (points, torch.randn(1024, 64) / 8, torch.randn(1024))


@workload("dense")
def matmul(scale: float) -> Built:
    m, k, n = size(4096, scale, 130), size(1024, scale, 260), size(2048, scale, 520)
    return (lambda lhs_t, rhs: lhs_t.T @ rhs), (torch.randn(k, m) / 32, torch.randn(k, n))


@workload("dense")
def linear_gelu(scale: float) -> Built:
    def fn(x, w, b):
        return F.gelu(F.linear(x, w, b))

    n = size(3072, scale, 520)
    return fn, (torch.randn(size(512, scale), 768), torch.randn(n, 768) / 28, torch.randn(n))


@workload("dense")
def broadcast_select(scale: float) -> Built:
    def fn(mask, x, fill):
        return torch.where(mask[:, None, None, :], x * 0.125, fill[None, :, None, None])

    rows, n = size(8, scale, 2), size(256, scale, 40)
    return fn, (torch.rand(rows, n) > 0.2, torch.randn(rows, 12, n, n), torch.randn(12))


@workload("dense")
def residual_rmsnorm(scale: float) -> Built:
    def fn(x, residual, weight):
        h = x + residual
        return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * weight, h

    rows = size(1024, scale)
    return fn, (torch.randn(rows, 2048), torch.randn(rows, 2048), torch.randn(2048))
