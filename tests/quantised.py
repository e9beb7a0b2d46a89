"""Quantised weights and short codes, spelled as users spell them."""

import torch
import torch.nn.functional as F


def bytes_of(*shape, dtype=torch.uint8):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def int4_linear(x, packed, steps, zeros):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(*steps.shape[:2], -1)
    return F.linear(x, ((nibbles.to(x.dtype) - zeros) * steps).flatten(1))


def levels_linear(x, packed, steps, levels):
    """Each nibble names one of sixteen levels, as in NF4."""
    nibbles = torch.stack((packed // 16, packed % 16), -1).view(*steps.shape[:2], -1)
    return F.linear(x, (levels[nibbles.long()] * steps).flatten(1))


def words_product(x, words, steps):
    """Eight steps of the depth in each word of `[in, out]` weights, as in GPTQ."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)[:, None]
    nibbles = ((words[:, None] >> shifts) & 15).view(len(steps), -1, words.shape[1])
    return x @ ((nibbles - 8) * steps).flatten(0, 1)


def count_by_halves(x):
    ones = (256**x.dtype.itemsize - 1) // 255
    x = x - ((x >> 1) & 0x55 * ones)
    x = (x & 0x33 * ones) + ((x >> 2) & 0x33 * ones)
    x = (x + (x >> 4)) & 0x0F * ones
    return x if ones == 1 else (x * ones) >> (8 * x.dtype.itemsize - 8)


def nearest(queries, codes):
    return count_by_halves(queries[:, None] ^ codes).sum(-1).topk(5, largest=False)


def nearest_by_table(queries, codes, counts):
    return counts[(queries[:, None] ^ codes).long()].sum(-1).topk(5, largest=False)


def scanned(tables, codes):
    """Distances to product-quantised vectors."""
    parts = torch.arange(codes.shape[1], device=codes.device)
    return tables[:, parts, codes.long()].sum(-1).topk(5, largest=False)
