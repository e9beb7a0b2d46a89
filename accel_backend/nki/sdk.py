"""What this machine has of Trainium and of the Neuron SDK."""

import importlib
import os
from pathlib import Path

from lowering.targets.nki.chips import CHIPS, TRN1, TRN2

_INSTANCE_TYPE = Path("/sys/devices/virtual/dmi/id/product_name")  # "trn2.48xlarge" on EC2
_ALIASES = {"inf2": TRN1.name, **{f"gen{chip.generation}": name for name, chip in CHIPS.items()}}


def chip_name() -> str:
    """The chip that `NEURON_PLATFORM_TARGET_OVERRIDE` names, or this instance's, or trn2."""
    named = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE")
    if not named and os.access(_INSTANCE_TYPE, os.R_OK):
        named = _INSTANCE_TYPE.read_text()
    family = (named or "")[:4]
    return family if family in CHIPS else _ALIASES.get(family, TRN2.name)


def default_cores() -> int:
    """The physical cores in a logical one, unless `NEURON_LOGICAL_NC_CONFIG` says otherwise."""
    return 1 if chip_name() == TRN1.name else 2


def what_to_install(device_type: str) -> str | None:
    """A message for the user, if kernels cannot be launched on an `xla` or `neuron` device."""
    # On PyPI these names are empty placeholders, so importing them proves nothing.
    needed = {"nki": ("nki.isa", "dma_copy"), "neuronx-cc": ("neuronxcc", "__version__")}
    needed["torch-neuronx"] = ("torch_neuronx", "__version__")
    if device_type == "xla":
        needed["torch-xla"] = ("torch_xla", "sync")
    missing = [package for package, (module, name) in needed.items() if not _has(module, name)]
    if not missing:
        return None
    return (
        f"the nki target needs the Neuron SDK on {device_type} devices, and lacks "
        f"{', '.join(missing)}. Add AWS's Neuron package repository to pip as an extra index, "
        "then run: pip install 'accel-backend[neuron]'"
    )


def _has(module: str, name: str) -> bool:
    try:
        return hasattr(importlib.import_module(module), name)
    except ImportError:
        return False
