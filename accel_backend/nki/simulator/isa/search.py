"""The instructions that find eight values of each row at a time."""

from collections.abc import Iterable

import numpy as np

from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import STORED_AS
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks
from accel_backend.nki.simulator.operators import refuse_nan
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import MAX_SEARCH_WIDTH, MIN_SEARCH_WIDTH, Engine

_SLOTS = 8
_INDEX_TYPES = ("uint16", "uint32")
_NO_MATCH = -1


def max8(dst: View, src: View, name: str | None = None) -> None:
    _check_search(src, dst=dst)
    if current_core().issue("max8", Engine.vector, [dst], [src]):
        values = src.floats()
        refuse_nan(values, "the data")
        largest = np.partition(values, -_SLOTS, axis=1)[:, -_SLOTS:]
        dst.write(np.sort(largest, axis=1)[:, ::-1])


def nc_find_index8(dst: View, data: View, vals: View, name: str | None = None) -> None:
    _check_search(data, dst=dst, vals=vals)
    checks.dtype("dst", dst, _INDEX_TYPES)
    if current_core().issue("nc_find_index8", Engine.vector, [dst], [data, vals]):
        positions = _match(data.floats(), vals.floats(), range(_SLOTS))
        dst.write(positions.astype(STORED_AS[dst.dtype]))  # no match wraps to all ones


def nc_match_replace8(
    dst: View,
    data: View,
    vals: View,
    imm: float,
    dst_idx: View | None = None,
    name: str | None = None,
) -> None:
    _check_search(data, vals=vals)
    checks.elementwise(dst, data)
    checks.constant("imm", imm)
    outputs = [dst]
    if dst_idx is not None:
        checks.extent("dst_idx", dst_idx, data.shape[0], _SLOTS)
        checks.dtype("dst_idx", dst_idx, _INDEX_TYPES)
        outputs.append(dst_idx)
    if not current_core().issue("nc_match_replace8", Engine.vector, outputs, [data, vals]):
        return
    values = data.floats().copy()
    positions = _match(values, vals.floats(), reversed(range(_SLOTS)))
    matched = positions != _NO_MATCH
    values[np.nonzero(matched)[0], positions[matched]] = imm
    dst.write(values)
    if dst_idx is not None:
        if not matched.all():
            raise refusal("dst_idx is undefined for a value that has no match")
        dst_idx.write(positions.astype(STORED_AS[dst_idx.dtype]))


def _check_search(data: View, **eight_wide: View) -> None:
    checks.tiles(data)
    if data.ndim > 3 or not MIN_SEARCH_WIDTH <= data.width <= MAX_SEARCH_WIDTH:
        raise refusal(
            f"it searches {MIN_SEARCH_WIDTH} to {MAX_SEARCH_WIDTH:,} elements per partition, "
            f"on at most 2 free axes, unlike {data}"
        )
    for role, tile in eight_wide.items():
        checks.extent(role, tile, data.shape[0], _SLOTS)


def _match(data: np.ndarray, wanted: np.ndarray, slots: Iterable[int]) -> np.ndarray:
    """Give each slot in turn the earliest occurrence of its value that is still free."""
    refuse_nan(data, "the data")
    refuse_nan(wanted, "vals")
    _refuse_mixed_zeros(data, wanted)
    free, rows = data.copy(), np.arange(len(data))
    positions = np.empty(wanted.shape, np.int64)
    for slot in slots:
        equal = free == wanted[:, slot, None]
        first = equal.argmax(axis=1)
        found = equal[rows, first]
        positions[:, slot] = np.where(found, first, _NO_MATCH)
        free[rows[found], first[found]] = np.nan
    return positions


def _refuse_mixed_zeros(data: np.ndarray, wanted: np.ndarray) -> None:
    rows = (wanted == 0).any(axis=1)
    if rows.any():
        both = np.concatenate([data[rows], wanted[rows]], axis=1)
        zero, negative = both == 0, np.signbit(both)
        if ((zero & negative).any(axis=1) & (zero & ~negative).any(axis=1)).any():
            raise refusal("whether -0.0 matches 0.0 is undefined on the chip; add 0.0 beforehand")
