"""NKI's data types, which are strings, and the chip's conversions between them."""

from typing import Any

import ml_dtypes
import numpy as np

from accel_backend.nki.simulator.errors import refusal

INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
FLOAT8 = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2")
# Four values to an element. They can be moved, but only the MX instructions compute on them.
PACKED = {"float8_e4m3fn_x4": "uint32", "float8_e5m2_x4": "uint32", "float4_e2m1fn_x4": "uint16"}

STORED_AS: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in (*INTEGERS, "float16", "float32")},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in (*FLOAT8, "bfloat16")},
    **{name: np.dtype(carrier) for name, carrier in PACKED.items()},
    "bool": np.dtype(np.uint8),
    "tfloat32": np.dtype(np.float32),
}


def dtype_named(dtype: Any) -> str:
    """The NKI type for an NKI or NumPy type."""
    try:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in STORED_AS:
        raise refusal(f"the chip has no type {name}")
    return name


def is_integer(dtype: str) -> bool:
    return dtype in INTEGERS or dtype == "bool"


def convert(values: np.ndarray, dtype: str) -> np.ndarray:
    """Convert as the engines do: through float32, to nearest even, saturating at integer limits."""
    stored = STORED_AS[dtype]
    if dtype == "tfloat32":
        return _round_to_tfloat32(values.astype(np.float32))
    if values.dtype == stored:
        return values
    if dtype in PACKED:
        raise refusal(f"nothing converts to the packed type {dtype}")
    if values.dtype == np.bool_:
        return values.astype(stored)
    values = values.astype(np.float32, copy=False)
    if not is_integer(dtype):
        return values.astype(stored, copy=False)
    if np.isnan(values).any():
        raise refusal(f"converting NaN to {dtype} is undefined")
    return saturate(np.rint(values).astype(np.float64), dtype)


def saturate(values: np.ndarray, dtype: str) -> np.ndarray:
    limits = np.iinfo(STORED_AS[dtype])
    return np.clip(values, limits.min, limits.max).astype(STORED_AS[dtype])


def _round_to_tfloat32(values: np.ndarray) -> np.ndarray:
    dropped = 13
    bits = values.view(np.uint32)
    to_even = (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
    rounded = ((bits + to_even) >> dropped << dropped).astype(np.uint32).view(np.float32)
    return np.where(np.isnan(values), values, rounded)
