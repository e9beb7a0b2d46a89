"""Transfers, the only instructions that reach HBM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_backend.nki.simulator import operators
from accel_backend.nki.simulator.core import current_core
from accel_backend.nki.simulator.dtypes import STORED_AS
from accel_backend.nki.simulator.errors import refusal
from accel_backend.nki.simulator.isa import checks, enums
from accel_backend.nki.simulator.isa.gaps import Gaps
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import Engine

_TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


def dma_copy(
    dst: View,
    src: View,
    priority: int | None = None,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    engine: Engine = Engine.unknown,
    name: str | None = None,
) -> None:
    oob_mode, dge_mode = _check_transfer(dst, src, priority, oob_mode, dge_mode)
    checks.member(engine, Engine)
    if dge_mode is enums.dge_mode.hwdge:
        checks.same_dtype(dst, src)
    if not current_core().issue("dma_copy", Engine.dma, [dst], [src], dge_mode.name):
        return
    if dst.storage.on_chip and not (dst.indirection or src.indirection):
        gaps = Gaps()
        gaps.write(dst, gaps.rows(src))
    else:
        _store(dst, *_fetch(src, oob_mode), oob_mode)


def dma_transpose(
    dst: View,
    src: View,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    name: str | None = None,
) -> None:
    oob_mode, dge_mode = _check_transfer(dst, src, priority, oob_mode, dge_mode)
    checks.generation(3, "a DMA transpose")
    checks.within(Buffer.sbuf, dst=dst)
    checks.same_dtype(dst, src)
    order = _TRANSPOSES.get(src.ndim)
    if order is None or (axes is not None and tuple(axes) != order):
        raise refusal(f"the axes must be one of {list(_TRANSPOSES.values())}, and match {src}")
    if dst.shape != tuple(src.shape[axis] for axis in order):
        raise refusal(f"{dst} does not have the transposed shape of {src}")
    if src.itemsize not in (2, 4):
        raise refusal(f"it takes types of 2 or 4 bytes, not {src.dtype}")
    if dge_mode is enums.dge_mode.hwdge and (
        src.itemsize != 2 or src.shape[-1] > 128 or (src.ndim == 2 and src.shape[0] != 16)
    ):
        raise refusal(f"hwdge wants 2 bytes, at most 128 columns and 16 rows, unlike {src}")
    if current_core().issue("dma_transpose", Engine.dma, [dst], [src], dge_mode.name):
        values, found = _fetch(src, oob_mode)
        found = None if found is None else found.transpose(order)
        _store(dst, values.transpose(order), found, oob_mode)


def dma_compute(
    dst: View,
    srcs: Sequence[View],
    reduce_op: Any,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    name: str | None = None,
) -> None:
    operators.operator_name(reduce_op, ("add",))
    for src in srcs:
        oob_mode, _ = _check_transfer(dst, src, None, oob_mode, enums.dge_mode.unknown)
    if current_core().issue("dma_compute", Engine.dma, [dst], srcs):
        total = np.zeros(dst.size, np.float32)
        for src, scale in zip(srcs, scales or [1.0] * len(srcs), strict=True):
            total += _fetch(src, oob_mode)[0].astype(np.float32).ravel() * np.float32(scale)
        _store(dst, total, None, oob_mode)


def _check_transfer(
    dst: View, src: View, priority: int | None, oob_mode: enums.oob_mode, dge_mode: enums.dge_mode
) -> tuple[enums.oob_mode, enums.dge_mode]:
    checks.tensors(dst, src)
    oob_mode = checks.member(oob_mode, enums.oob_mode)
    dge_mode = checks.member(dge_mode, enums.dge_mode)
    if Buffer.psum in (dst.buffer, src.buffer):
        raise refusal("DMA cannot reach PSUM; go through SBUF with tensor_copy")
    if dst.size != src.size:
        raise refusal(f"{dst} and {src} differ in their number of elements")
    if priority is not None:
        checks.generation(4, "priority")
    if dge_mode is enums.dge_mode.hwdge:
        checks.generation(3, "hwdge")
    if dge_mode is enums.dge_mode.none and (dst.indirection or src.indirection):
        raise refusal("a run-time offset needs generated descriptors, which dge_mode.none forbids")
    return oob_mode, dge_mode


def _pieces(view: View, oob_mode: enums.oob_mode) -> list[tuple[slice, View]]:
    """The parts of an indirect view that are to be moved: their rows, and where those lie."""
    assert view.indirection is not None
    per_row, limit = view.indirection.per_row, view.indirection.limit
    return [
        (slice(row, row + 1) if per_row else slice(None), view.at_index(index))
        for row, index in enumerate(view.indices().tolist())
        if oob_mode is enums.oob_mode.error or 0 <= index <= limit
    ]


def _fetch(src: View, oob_mode: enums.oob_mode) -> tuple[np.ndarray, np.ndarray | None]:
    """The values of `src` and, if some were skipped, which of them were found."""
    if src.indirection is None:
        return src.read(), None
    values, found = np.zeros(src.shape, STORED_AS[src.dtype]), np.zeros(src.shape, np.bool_)
    for rows, piece in _pieces(src, oob_mode):
        values[rows], found[rows] = piece.read(), True
    return values, None if found.all() else found


def _store(
    dst: View, values: np.ndarray, found: np.ndarray | None, oob_mode: enums.oob_mode
) -> None:
    if dst.indirection is None:
        dst.write(values, found)
        return
    for rows, piece in _pieces(dst, oob_mode):
        where = None if found is None else found.reshape(dst.shape)[rows]
        piece.write(values.reshape(dst.shape)[rows], where)
