"""Holds a kernel's results against PyTorch's. Saved kernels carry a copy, so it needs no accel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
ROUNDING = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
ROUNDINGS_TRIED = 24
EXACT_OPERATORS = (
    "abs amax amin arange cat clamp clamp_max clamp_min clone constant_pad_nd copy embedding flip "
    "full full_like gather index index_select masked_fill max maximum min minimum neg ones "
    "ones_like relu repeat roll round scalar_tensor scatter select_scatter slice_scatter "
    "stack to_copy tril triu unsafe_view where zeros zeros_like"
)
SUMMING_OPERATORS = ("mm", "mv", "dot", "conv", "dist", "sum", "mean", "norm", "log_softmax")


class Eager(torch.overrides.TorchFunctionMode):
    """PyTorch with ties going to the lowest index, and, given a seed, other rounding."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket") or func.is_view:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.strip("_")
        if name in ("topk", "sort", "kthvalue"):
            return getattr(self, name)(*args, **kwargs)
        results = func(*args, **kwargs)
        if "empty" in name:
            return results.zero_()
        if self.generator and name not in EXACT_OPERATORS.split():
            for result in results if isinstance(results, tuple | list) else [results]:
                self.round_otherwise(result, any(word in name for word in SUMMING_OPERATORS))
        return results

    def topk(self, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        ordered = x.sort(dim=dim, descending=largest, stable=True)
        return [each.narrow(dim, 0, k).contiguous() if x.ndim else each for each in ordered]

    def sort(self, x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
        return x.sort(dim=dim, descending=descending, stable=True)

    def kthvalue(self, x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
        """Any of the tied positions is right."""
        values, positions = x.kthvalue(k, dim, keepdim=True)
        if self.generator:
            tied = x.isclose(values, 0, 0, equal_nan=True)
            positions = (tied * self.noise(x).exp()).argmax(dim, keepdim=True)
        return [each if keepdim else each.squeeze(dim) for each in (values, positions)]

    def round_otherwise(self, x: Any, is_sum: bool) -> None:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            error = ROUNDING[x.dtype]
            if is_sum and allows_tf32():
                error = max(error, ROUNDING[torch.float16])
            size = x.abs().nan_to_num(0, 0) + (typical_size(x) if is_sum else 0)
            x += size * error * self.noise(x)

    def noise(self, x: torch.Tensor) -> torch.Tensor:
        return torch.randn(x.shape, generator=self.generator).to(x.device)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def typical_size(x: torch.Tensor) -> float:
    sizes = x[x.isfinite()].abs()
    return float(sizes.median()) if sizes.numel() else 0.0


def agreement(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not want.is_floating_point():
        return got == want
    tolerance = TOLERANCE[want.dtype]
    return got.isclose(want, tolerance, tolerance * typical_size(want), equal_nan=True)


def left_open(got: torch.Tensor, want: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Where `other`, which only rounds differently, is about as far from `want` as `got` is."""
    moved = ~agreement(other, want)
    if not want.is_floating_point():
        return moved
    return moved & (~(other - want).isfinite() | ((got - want).abs() <= 2 * (other - want).abs()))


@torch.no_grad()
def first_difference(
    results: Sequence[torch.Tensor], expected: Callable[[], Sequence[torch.Tensor]]
) -> str | None:
    """What is wrong with the results, if anything. Rounding may settle a near tie either way."""
    with Eager():
        wanted = expected()
    for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {number} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
    wrong = [~agreement(got, want) for got, want in zip(results, wanted)]
    for seed in range(ROUNDINGS_TRIED):
        if not any(mask.any() for mask in wrong):
            break
        with Eager(seed):
            others = expected()
        for mask, got, want, other in zip(wrong, results, wanted, others):
            mask &= ~left_open(got, want, other)
    for number, (mask, got, want) in enumerate(zip(wrong, results, wanted)):
        if mask.any():
            at = tuple(mask.nonzero()[0].tolist())
            return (
                f"{int(mask.sum())} of {mask.numel()} elements of result {number} differ; "
                f"at {list(at)} the kernel gives {got[at].item()} and PyTorch {want[at].item()}"
            )
    return None
