"""Updates of memory that several threads may make to one place."""

import triton
import triton.language as tl


@triton.jit
def atomic_extreme(pointers, x, mask, LARGEST: tl.constexpr):
    """NaN wins and stays. Most values lose to what is there, which a plain load shows sooner."""
    old = tl.load(pointers, mask, cache_modifier=".cg")
    wins = (old == old) & ~(x <= old if LARGEST else x >= old)
    if (
        x.dtype.is_floating()
    ):  # Triton orders the bits, in which NaN lies beyond its sign's infinity
        BITS: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
        nan = tl.full([], BITS.get_int_max_value() if LARGEST else -1, BITS)
        x = tl.where(x == x, x, nan.to(x.dtype, bitcast=True))
    if LARGEST:
        tl.atomic_max(pointers, x, wins & mask, sem="relaxed")
    else:
        tl.atomic_min(pointers, x, wins & mask, sem="relaxed")
