"""What a product adds up at each step, and with which instruction. `terms.h` has the C."""

from dataclasses import dataclass

import torch

from lowering.ir import Dot
from lowering.ir.dtypes import NAMES, SMALL_INTEGERS, arithmetic_type
from lowering.sizes import exact_quotient
from lowering.targets.cpu.machine import Extension, Machine

UNBROKEN = 1 << 30  # a stretch, for sums that are exact


@dataclass(frozen=True)
class Term:
    name: str
    stored: torch.dtype  # of the scalars, as they are read
    add: str
    cycles: float = 0.5  # for each vector
    stretch: int = 512  # steps that are summed from zero
    total: str = ""  # makes numbers of the sums of a stretch
    mend: str = ""
    shift: int = 0  # with the next, what `interleave` does to the panel
    flip: int = 0

    @property
    def factor(self) -> torch.dtype:
        return arithmetic_type(self.stored)

    @property
    def step(self) -> int:
        """How many steps of the depth share a lane."""
        return self.factor.itemsize // self.stored.itemsize

    @property
    def macros(self) -> dict[str, object]:
        """For an inclusion of `product.h`."""
        return {
            "PRODUCT": self.name,
            "FACTOR": NAMES[self.factor],
            "STORED": NAMES[self.stored],
            "ADD": self.add,
            "TOTAL": self.total,
            "STRETCH": self.stretch,
            **({"MEND": self.mend} if self.mend else {}),
        }


BF16_PAIRS = Term("bf16_pairs", torch.bfloat16, "add_bf16_pairs", stretch=256, shift=16)
I16_PAIRS = Term("i16_pairs", torch.int16, "add_i16_pairs", 0.75, UNBROKEN)
I8_QUADS = Term(
    "i8_quads", torch.int8, "add_i8_quads", 0.5, UNBROKEN, mend="remove_offset", flip=0x80808080
)


def plain_term(dtype: torch.dtype) -> Term:
    name = NAMES[dtype]
    return Term(f"plain_{name}", dtype, f"fma_{name}", 0.5 if dtype.is_floating_point else 1.5)


def packed_term(dot: Dot, machine: Machine) -> Term | None:
    """The instruction that takes the most steps of the depth at once, if any takes several."""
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
