"""What a product adds up at each step, and with which instruction. `terms.h` has the C."""

from dataclasses import dataclass

import torch

from lowering.ir import Dot
from lowering.ir.dtypes import NAMES, SMALL_INTEGERS
from lowering.sizes import exact_quotient
from lowering.targets.cpu.machine import Extension, Machine
from lowering.targets.cpu.product.kinds import BitCount, TableScan

UNBROKEN = 1 << 30  # a stretch, for sums that are exact
MOST_COUNTS = 28  # that a byte holds, in whole turns of the innermost loop


@dataclass(frozen=True)
class Term:
    name: str
    factor: torch.dtype  # of the sums, and of the panel's lanes
    stored: torch.dtype  # of the scalars, as they are read
    add: str = ""
    cycles: float = 0.5  # for each vector
    stretch: int = 512  # steps that are summed from zero
    total: str = ""  # makes numbers of the sums of a stretch
    mend: str = ""
    entries: int = 0  # of the table that each step looks into
    shift: int = 0  # with the next, what `interleave` does to the panel
    flip: int = 0

    @property
    def step(self) -> int:
        """How many steps of the depth share a lane."""
        return 1 if self.entries else self.factor.itemsize // self.stored.itemsize

    @property
    def macros(self) -> dict[str, object]:
        """For an inclusion of `product.h`."""
        optional = {"ADD": self.add, "MEND": self.mend, "ENTRIES": self.entries}
        return {
            "PRODUCT": self.name,
            "FACTOR": NAMES[self.factor],
            "STORED": NAMES[self.stored],
            "TOTAL": self.total,
            "STRETCH": self.stretch,
            **{macro: text for macro, text in optional.items() if text},
        }


_F32, _I32 = torch.float32, torch.int32
BF16_PAIRS = Term("bf16_pairs", _F32, torch.bfloat16, "add_bf16_pairs", stretch=256, shift=16)
I16_PAIRS = Term("i16_pairs", _I32, torch.int16, "add_i16_pairs", 0.75, UNBROKEN)
I8_QUADS = Term(
    "i8_quads",
    _I32,
    torch.int8,
    "add_i8_quads",
    0.5,
    UNBROKEN,
    mend="remove_offset",
    flip=0x80808080,
)


def plain_term(dtype: torch.dtype) -> Term:
    name, cycles = NAMES[dtype], 0.5 if dtype.is_floating_point else 1.5
    return Term(f"plain_{name}", dtype, dtype, f"fma_{name}", cycles)


def special_term(dot: Dot, machine: Machine) -> Term | None:
    """None if the product is best done by plain multiplications."""
    if isinstance(dot, BitCount):
        cycles = 1.5 if Extension.VPOPCNT in machine.extensions else 4
        name = f"{dot.op}_bits"
        return Term(name, _I32, _I32, f"add_{name}", cycles, MOST_COUNTS, "total_counts")
    if isinstance(dot, TableScan):
        entries = dot.over[-1].size
        name = f"tables_of_{entries}_{NAMES[dot.dtype]}"
        return Term(name, dot.dtype, torch.uint8, cycles=2 / entries, entries=entries)
    dtype = dot.left.dtype
    usable = {
        I8_QUADS: dtype == torch.int8 and Extension.VNNI in machine.extensions,
        I16_PAIRS: dtype in SMALL_INTEGERS and machine.vector_bytes >= 32,
        BF16_PAIRS: dtype == torch.bfloat16 and Extension.BF16 in machine.extensions,
    }
    for term in filter(usable.get, usable):
        if len(dot.over) == 1 and exact_quotient(dot.over[0].length, term.step) is not None:
            return term
    return None
