"""Times that others recorded on a trn2, and the cost model's error on them.

Tilebench (`results/TRN2/csv`, commits 87acd6f8, 33e40ace and bca791b1) timed hand-written NKI
kernels on both cores of a logical core. Each trace below issues about the instructions of one of
them, at its tile sizes, for the model to price. The traces compute nothing meaningful.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from accel_backend.nki.inspection import TensorSpec, inspect
from accel_backend.nki.simulator.launch import jit
from accel_backend.nki.simulator.modules import PACKAGE
from lowering.targets.nki import costs

nl, nisa = PACKAGE["nki.language"], PACKAGE["nki.isa"]
F16, F32 = "float16", "float32"
Tile = Any


class Memory:
    """A tensor in HBM that is large enough for any transfer of a trace."""

    def __init__(self, tensor: Any) -> None:
        self.dtype, self._source = tensor.dtype, tensor

    def load(self, width: int, rows: int = 128) -> Tile:
        return nl.load(self._source[:rows, :width])

    def store(self, tile: Tile) -> Any:
        result = nl.ndarray(self._source.shape, tile.dtype, nl.private_hbm)
        nisa.dma_copy(result[: tile.shape[0], : tile.shape[1]], tile)
        return result


def _chain(column: Tile, steps: int) -> Tile:
    """Small vector instructions, each waiting for the last."""
    for _ in range(steps):
        column = nl.multiply(column, column)
    return column


def _best_eight(tile: Tile) -> Tile:
    values, columns = nl.ndarray((128, 8), tile.dtype), nl.ndarray((128, 8), nl.uint16)
    nisa.max8(values, tile)
    nisa.nc_find_index8(columns, tile, values)
    return columns


def add(hbm: Memory, elements: int) -> None:
    width = elements // 256
    for start in range(0, width, 16384):
        size = min(16384, width - start)
        hbm.store(nl.add(hbm.load(size), hbm.load(size)))


def gate(hbm: Memory, rows: int) -> None:
    for _ in range(rows // 256):
        best = _best_eight(hbm.load(128))
        first, second = (nl.exp(_chain(nl.copy(best[:, at], F32), 1)) for at in range(2))
        scale = nl.reciprocal(nl.add(first, second))
        for pair in ((nl.multiply(first, scale), nl.multiply(second, scale)), (best[:, 0],) * 2):
            tile = nl.ndarray((128, 2), F32)
            for at, column in enumerate(pair):
                nisa.tensor_copy(tile[:, at], column)
            hbm.store(tile)


def argmax(hbm: Memory, columns: int) -> None:
    for _ in range(8):
        found = [_best_eight(hbm.load(256)) for _ in range(columns // 256)]
        hbm.store(_chain(nl.copy(found[-1][:, 0], F32), 8))


def rms_norm(hbm: Memory, columns: int) -> None:
    weights = hbm.load(columns)
    for _ in range(8):
        total = nl.zeros((128, 1), F32)
        for _ in range(columns // 1024):
            squares, part = nl.ndarray((128, 1024), F32), nl.ndarray((128, 1), F32)
            nisa.activation_reduce(squares, nl.square, hbm.load(1024), nl.add, part)
            total = nl.add(total, part)
        scale = _chain(total, 12)
        for start in range(0, columns, 1024):
            x, weight = hbm.load(1024), weights[:, start : start + 1024]
            nisa.scalar_tensor_tensor(x, x, nl.multiply, scale, nl.multiply, weight)
            hbm.store(x)


def product(hbm: Memory, depth: int) -> None:
    """4,096 x depth x 4,096, in blocks of 1,024 columns and as much depth."""
    stacked = 1 if hbm.dtype == F32 else 2
    for _ in range(16 // stacked):
        sums: dict[tuple[int, int], Tile] = {}
        for _ in range(depth // 1024):
            blocks = [hbm.load(1024) for _ in range(stacked)]
            lefts = [[nl.transpose(x[:, nl.ds(128 * k, 128)]) for k in range(8)] for x in blocks]
            for n in range(0, 8, 2):
                rights = [hbm.load(1024) for _ in range(8)]
                for m, half in itertools.product(range(stacked), range(2)):
                    bank = nl.ndarray((128, 512), F32, nl.psum)
                    for left, right in zip(lefts[m], rights):
                        nisa.nc_matmul(bank, left, right[:, nl.ds(512 * half, 512)])
                    at = m, n + half
                    sums[at] = nl.add(sums[at], bank) if at in sums else nl.copy(bank)
        for total in list(sums.values())[::2]:
            hbm.store(nl.copy(total.expand_dim(1).broadcast(1, 2), hbm.dtype).reshape((128, 1024)))


def topk(hbm: Memory, length: int, k: int) -> None:
    """Bitonic networks on blocks of 2,048, level by level, and a last merge of the two cores'."""

    def exchange(tile: Tile, steps: int) -> Tile:
        width, count = tile.shape[1], 2 if tile.shape[1] == k else 4
        for _ in range(steps):
            source, tile = tile, nl.ndarray(tile.shape, F32)
            for start in range(0, width, width // count):
                piece = nl.ds(start, width // count)
                nisa.tensor_tensor(tile[:, piece], source[:, piece], source[:, piece], nl.maximum)
        return tile

    bits, left = k.bit_length() - 1, length // 2
    while left > k:
        blocks = math.ceil(left / 2048)
        for start in range(0, blocks, 128):
            tile = exchange(hbm.load(2048, min(128, blocks - start)), bits * (bits + 1) // 2)
            while (half := tile.shape[1] // 2) >= k:
                tile = exchange(nl.maximum(tile[:, :half], tile[:, half:]), bits)
            survivors = hbm.store(tile)
        hbm, left = Memory(survivors), blocks * k
    hbm.store(exchange(hbm.load(k, 1), bits + 1))


class Recording(NamedTuple):
    trace: Callable[..., None]
    dtype: str
    sizes: tuple[int, ...]
    microseconds: float

    def __str__(self) -> str:
        return f"{self.trace.__name__} {' '.join(map(str, self.sizes))} {self.dtype}"

    def estimate(self) -> float:
        """In microseconds."""

        def kernel(x: Any) -> Any:
            self.trace(Memory(x), *self.sizes)
            return x

        spec = TensorSpec((128, 32768), self.dtype)
        return inspect(jit(kernel)[2], spec).estimated_seconds * 1e6


def _recorded(trace: Callable[..., None], dtype: str, times: dict[Any, float]) -> list[Recording]:
    return [
        Recording(trace, dtype, sizes if isinstance(sizes, tuple) else (sizes,), microseconds)
        for sizes, microseconds in times.items()
    ]


FITTED = [
    *_recorded(add, F16, {2**20: 27.3, 2**22: 60.2, 20 * 2**20: 208.2}),
    *_recorded(add, F32, {2**20: 37.4, 2**22: 105.2, 20 * 2**20: 480.7}),
    *_recorded(gate, F32, {1024: 28.0, 4096: 63.6, 20480: 220.9}),
    *_recorded(topk, F32, {(4096, 16): 68.5, (2**16, 64): 186.0, (2**18, 256): 393.5}),
    *_recorded(topk, F32, {(2**20, 16): 218.7, (2**20, 256): 620.0, (2**20, 1024): 1621.6}),
]
# Whole kernels, which had no say in the fit.
HELD_OUT = [
    *_recorded(argmax, F16, {1024: 91.8, 5120: 203.5, 20480: 559.9}),
    *_recorded(argmax, F32, {1024: 93.0, 5120: 228.1, 20480: 593.4}),
    *_recorded(rms_norm, F16, {1024: 43.5, 4096: 123.1, 10240: 233.7}),
    *_recorded(rms_norm, F32, {1024: 50.9, 4096: 150.5, 10240: 348.8}),
    *_recorded(product, F16, {1024: 385.2, 4096: 1189.4, 16384: 4326.7}),
    *_recorded(product, F32, {1024: 1166.5, 4096: 4581.6}),
]


def _gate(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    best, experts = logits.topk(2)
    return best.softmax(-1), experts


def _best(k: int) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: x.topk(k).values


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


class Program(NamedTuple):
    """The same work in PyTorch, with the microseconds of eager and of the hand-written kernel."""

    fn: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    eager: int | None
    by_hand: int


_ROWS, _SQUARE = (2048, 10240), (4096, 4096)
PROGRAMS = {
    "add, 1M": Program(torch.add, [(2**20,)] * 2, torch.float, 33, 37),
    "add, 21M": Program(torch.add, [(20 * 2**20,)] * 2, torch.float, 396, 481),
    "top-2 gate, 1,024 x 128": Program(_gate, [(1024, 128)], torch.float, 77, 28),
    "top-2 gate, 20,480 x 128": Program(_gate, [(20480, 128)], torch.float, 331, 221),
    "argmax, 2,048 x 20,480": Program(
        lambda x: x.argmax(1), [(2048, 20480)], torch.float, None, 593
    ),
    "top 256 of 262,144": Program(_best(256), [(2**18,)], torch.float, 26870, 394),
    "top 16 of 1M": Program(_best(16), [(2**20,)], torch.float, 5600, 219),
    "top 256 of 1M": Program(_best(256), [(2**20,)], torch.float, 107663, 620),
    "top 1,024 of 1M": Program(_best(1024), [(2**20,)], torch.float, None, 1622),
    "softmax, 2,048 x 10,240": Program(lambda x: x.softmax(1), [_ROWS], torch.half, 305, 410),
    "RMS norm, 2,048 x 10,240": Program(_rms_norm, [_ROWS, _ROWS[1:]], torch.bfloat16, 292, 235),
    "product, depth 4,096": Program(torch.mm, [_SQUARE] * 2, torch.half, 979, 1189),
    "product, depth 16,384": Program(
        torch.mm, [(4096, 16384), (16384, 4096)], torch.half, 4300, 4327
    ),
}


def errors(recordings: Iterable[Recording]) -> list[float]:
    """Each estimate's, as a share of the recorded time."""
    return [each.estimate() / each.microseconds - 1 for each in recordings]


_STEPS = {"LAUNCH_SECONDS": 2e-6, "DMA_ISSUE_SECONDS": 50e-9, "INSTRUCTION_CYCLES": 10}


def fit() -> dict[str, float]:
    """The constants of `costs` with the least squared log error on `FITTED`, by descent."""

    def constants(point: tuple[int, ...]) -> dict[str, float]:
        return {name: step * count for (name, step), count in zip(_STEPS.items(), point)}

    @functools.cache
    def loss(point: tuple[int, ...]) -> float:
        with mock.patch.multiple(costs, **constants(point)):
            return statistics.fmean(math.log1p(error) ** 2 for error in errors(FITTED))

    def around(point: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for axis, step in itertools.product(range(len(point)), (0, -1, 1)):
            yield (*point[:axis], max(0, point[axis] + step), *point[axis + 1 :])

    point = tuple(round(getattr(costs, name) / step) for name, step in _STEPS.items())
    while (better := min(around(point), key=loss)) != point:
        point = better
    return constants(point)
