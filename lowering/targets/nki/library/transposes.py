"""Transposes, by whichever engine does them exactly on the chip at hand."""

import nki.isa as nisa
import nki.language as nl


def load_transposed(tile: nl.NkiTensor, source: nl.NkiTensor) -> None:
    """Fill a `[p, n]` tile from a `[n, p]` window on HBM."""
    if nisa.get_nc_version() != nisa.nc_version.gen2:
        nisa.dma_transpose(tile, source)
    else:  # trn1 has no DMA transpose, and its tensor engine corrupts tiles that hold NaN
        rows, width = tile.shape
        for start in range(0, width, 128):
            count = min(128, width - start)
            block = nl.ndarray((count, rows), tile.dtype)
            nisa.dma_copy(block, source[start : start + count])
            _transpose_by_vector(tile[:, nl.ds(start, count)], block)


def store_transposed(target: nl.NkiTensor, tile: nl.NkiTensor) -> None:
    """Write a `[p, n]` tile to a `[n, p]` window on HBM, in runs of `p` elements."""
    width = tile.shape[1]
    count, rest = divmod(width, 128)
    if count > 0:
        blocks = _turned_blocks(tile[:, 0 : 128 * count].reshape_dim(1, (count, 128)))
        places = target[0 : 128 * count].reshape_dim(0, (count, 128)).permute((1, 0, 2))
        nisa.dma_copy(places, blocks)
    if rest > 0:
        block = _turned_blocks(tile[:, 128 * count : width].reshape_dim(1, (1, rest)))
        nisa.dma_copy(target[128 * count : width], block)


def transposed(block: nl.NkiTensor) -> nl.NkiTensor:
    """Of at most 128 columns. From trn2 on the result is in PSUM."""
    rows, width = block.shape
    if nisa.get_nc_version() == nisa.nc_version.gen2:
        result = nl.ndarray((width, rows), block.dtype)
        _transpose_by_vector(result, block)
    else:
        result = nl.ndarray((width, rows), block.dtype, nl.psum)
        nisa.nc_transpose(result, block)
    return result


def _turned_blocks(blocks: nl.NkiTensor) -> nl.NkiTensor:
    rows, count, width = blocks.shape
    turned = nl.ndarray((width, count, rows), blocks.dtype)
    if nisa.get_nc_version() != nisa.nc_version.gen2:
        nisa.dma_transpose(turned, blocks, (2, 1, 0))
    else:
        for i in range(count):
            _transpose_by_vector(turned[:, i, :], blocks[:, i, :])
    return turned


def _transpose_by_vector(tile: nl.NkiTensor, block: nl.NkiTensor) -> None:
    count, rows = block.shape
    for i in range(0, count, 32):
        for j in range(0, rows, 32):
            height, across = min(32, count - i), nl.ds(j, min(32, rows - j))
            nisa.nc_transpose(tile[across, nl.ds(i, height)], block[i : i + height, across])
