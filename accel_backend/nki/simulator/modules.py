"""Assembles the simulated `nki` package, and makes it importable."""

import builtins
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from accel_backend.nki.simulator import language, launch, objects, wrappers
from accel_backend.nki.simulator.core import selected_chip
from accel_backend.nki.simulator.dtypes import STORED_AS
from accel_backend.nki.simulator.errors import SimulationError, located
from accel_backend.nki.simulator.isa import (
    control,
    dma,
    elementwise,
    enums,
    gpsimd,
    matmul,
    reductions,
    search,
    select,
)
from accel_backend.nki.simulator.memory import Buffer
from accel_backend.nki.simulator.registers import Register
from accel_backend.nki.simulator.tensor import Tensor
from lowering.targets.nki.chips import Engine, chip_named

# AWS's samples set this when they are imported.
_TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
_LEGACY_NAMES = ("arange", "mgrid", "par_dim")


class _MissingName(SimulationError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def _defined_in(*sources: ModuleType) -> dict[str, Any]:
    """The public functions and classes that the modules define themselves."""
    return {
        name: value
        for source in sources
        for name, value in vars(source).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == source.__name__
    }


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def __getattr__(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        legacy = attribute in _LEGACY_NAMES or name.startswith("neuronxcc")
        verdict = "belongs to the legacy dialect" if legacy else "is not in NKI, or not simulated"
        raise _MissingName(located(f"{name}.{attribute} {verdict}"))

    module = ModuleType(name)
    spec = ModuleSpec(name, loader=None, is_package=True)
    vars(module).update(members, __getattr__=__getattr__, __path__=[], __spec__=spec)
    return module


def _build_package() -> dict[str, ModuleType]:
    constants = {
        **_defined_in(enums),
        "engine": Engine,
        **{f"{engine.name}_engine": engine for engine in Engine},
    }
    instructions = _defined_in(
        control, dma, elementwise, gpsimd, matmul, reductions, search, select
    )
    annotations = {"tensor": Tensor, "mutable_tensor": Tensor}
    members: dict[str, dict[str, Any]] = {
        "nki": {"jit": launch.jit, "simulate": launch.simulate, "dtype": str, "tensor": Tensor},
        "nki.isa": {**instructions, **constants, "VirtualRegister": Register},
        "nki.isa.constants": constants,
        "nki.language": {
            **_defined_in(language, objects, wrappers),
            **wrappers.OPERATORS,
            **{name: name for name in STORED_AS},
            **Buffer.__members__,
            "hbm": language.hbm,
            "tile_size": language.tile_size,
            "bool_": "bool",
            "dtype": str,
            "DType": str,
            "MemoryRegion": Buffer,
            "NkiTensor": Tensor,
            "tensor": Tensor,
        },
        "nki.typing": annotations,
        # The legacy dialect is gone, but AWS's library still takes annotations from it.
        "neuronxcc": {},
        "neuronxcc.nki": {},
        "neuronxcc.nki.typing": annotations,
    }
    package = {name: _module(name, contents) for name, contents in members.items()}
    for name, module in package.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(package[parent], child, module)
    return package


PACKAGE = _build_package()


@contextmanager
def simulated(chip: str = "trn2") -> Iterator[None]:
    """Make `import nki` give the simulator, whose kernels run on NumPy arrays.

    `chip` is "trn1", "trn2" or "trn3". A kernel that breaks one of its rules raises
    `SimulationError`. An installed `nki` is hidden inside the block and back after it.
    """
    token = selected_chip.set(chip_named(chip))
    target = os.environ.get(_TARGET_VARIABLE)
    hidden = _remove_nki_modules()
    sys.modules.update(PACKAGE)
    try:
        yield
    finally:
        _remove_nki_modules()
        sys.modules.update(hidden)
        os.environ.pop(_TARGET_VARIABLE, None)
        if target is not None:
            os.environ[_TARGET_VARIABLE] = target
        selected_chip.reset(token)


def _remove_nki_modules() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in PACKAGE]
    return {name: sys.modules.pop(name) for name in names}


def load_source(source: str, filename: str, chip: str = "trn2") -> ModuleType:
    """Execute a kernel's source against the simulator.

    Unlike `simulated`, this leaves `sys.modules` alone, so it is safe beside other threads.
    Errors quote `source` under `filename`, which need not exist.
    """

    def import_module(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if name in PACKAGE:
            return PACKAGE[name if fromlist else name.partition(".")[0]]
        return builtins.__import__(name, globals, locals, fromlist, level)

    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = ModuleType("simulated_kernel")
    vars(module).update(
        __file__=filename, __builtins__={**vars(builtins), "__import__": import_module}
    )
    token = selected_chip.set(chip_named(chip))
    try:
        exec(compile(source, filename, "exec"), vars(module))
    finally:
        selected_chip.reset(token)
    return module
