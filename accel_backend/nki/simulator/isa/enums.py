"""The enumerations of `nki.isa`, under NKI's names."""

from enum import Enum, IntEnum


class reduce_cmd(Enum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(Enum):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(Enum):
    error = 0
    skip = 1


class matmul_perf_mode(Enum):
    none = "none"
    double_row = "double_row"


class dma_engine(Enum):
    dma = 1
    gpsimd_dma = 2


class nc_version(IntEnum):
    gen2 = 2
    gen3 = 3
    gen4 = 4
