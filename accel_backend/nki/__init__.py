"""For authors of NKI kernels: a strict simulator, and a topk to call on a tile."""

import functools
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from accel_backend.nki.simulator import modules
from accel_backend.nki.simulator.errors import SimulationError
from accel_backend.nki.simulator.modules import simulated
from lowering.printing.library import definitions
from lowering.targets.nki import library

if TYPE_CHECKING:
    from lowering.targets.nki.library.topk import topk

__all__ = ["SimulationError", "simulated", "topk"]


def __getattr__(name: str) -> Any:
    """Bind `topk` to whichever `nki` an import would give now, real or simulated."""
    if name != "topk":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if sys.modules.get("nki") is modules.PACKAGE["nki"]:
        return _simulated_library().topk
    try:
        return importlib.import_module(f"{library.__name__}.topk").topk
    except ModuleNotFoundError as error:
        raise ImportError(
            "topk is NKI source: install nki from AWS's Neuron package repository, or import "
            "topk inside `with accel_backend.nki.simulated():`"
        ) from error


@functools.cache
def _simulated_library() -> ModuleType:
    imports = "import nki.isa as nisa\nimport nki.language as nl\n\n"
    return modules.load_source(imports + definitions(library.__name__, "topk"), "topk.py")
