"""What one physical NeuronCore of each Trainium generation offers, from AWS's documentation."""

from dataclasses import dataclass
from enum import Enum

CORES = 2  # that a launch has by default, from trn2 on
PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
PSUM_BYTES = PSUM_BANKS * PSUM_BANK_BYTES

# Row lengths that max8, nc_find_index8 and nc_match_replace8 accept.
MIN_SEARCH_WIDTH = 8
MAX_SEARCH_WIDTH = 16384
BN_STATS_WIDTH = 512


class Engine(Enum):
    """The units of a core, which run concurrently. The values are those of `nisa.engine`."""

    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int
    sbuf_total_bytes: int  # per partition
    sbuf_bytes: int  # per partition, after what the compiler reserves
    tensor_hz: float
    vector_hz: float
    scalar_hz: float  # GpSimd runs at this clock too
    dma_bytes_per_second: float
    matmul_columns: int  # the widest moving operand of a matmul into float32

    def hertz(self, engine: Engine) -> float:
        if engine is Engine.tensor:
            return self.tensor_hz
        return self.vector_hz if engine is Engine.vector else self.scalar_hz


TRN1 = Chip("trn1", 2, 192 * 1024, 180_224, 2.8e9, 1.12e9, 1.4e9, 272e9, 512)
TRN2 = Chip("trn2", 3, 224 * 1024, 212_984, 2.4e9, 0.96e9, 1.2e9, 368e9, 512)
TRN3 = Chip("trn3", 4, 256 * 1024, 245_752, 2.4e9, 1.2e9, 1.2e9, 528e9, 4096)

CHIPS = {chip.name: chip for chip in (TRN1, TRN2, TRN3)}


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise ValueError(f"unknown chip {name!r}; expected one of {', '.join(CHIPS)}")
    return CHIPS[name]
