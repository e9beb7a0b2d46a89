"""What this machine has of Trainium and of the Neuron SDK."""

import importlib.metadata
import importlib.util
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


def default_cores(chip: str | None = None) -> int:
    """The physical cores in a logical one, unless `NEURON_LOGICAL_NC_CONFIG` says otherwise."""
    return 1 if (chip or chip_name()) == TRN1.name else 2


def cores(chip: str) -> int:
    """How many cores a launch would use."""
    return 1 if os.environ.get("NEURON_LOGICAL_NC_CONFIG") == "1" else default_cores(chip)


def device_type() -> str:
    """The torch device through which this installation would reach a chip."""
    return "xla" if importlib.util.find_spec("torch_xla") else "neuron"


def what_to_install(device_type: str) -> str | None:
    """A message for the user, if kernels cannot be launched on an `xla` or `neuron` device."""
    # On PyPI these names are empty placeholders, so importing them proves nothing.
    present = {
        "nki": _has("nki.isa", "dma_copy"),
        "neuronx-cc": _is_released("neuronx-cc") or _has("neuronxcc", "__version__"),
        "torch-neuronx": _is_released("torch-neuronx")
        or _is_released("libtorch-neuronx-lite")  # takes its place in AWS's vLLM stack
        or _has("torch_neuronx", "__version__"),
        "torch-xla": device_type != "xla" or _has("torch_xla", "sync"),
    }
    missing = [package for package, is_present in present.items() if not is_present]
    if not missing:
        return None
    bridge = "" if present["torch-neuronx"] and present["torch-xla"] else " 'torch-neuronx>=2.9'"
    return (
        f"the nki target needs the Neuron SDK on {device_type} devices, and lacks "
        f"{', '.join(missing)}. Add AWS's Neuron package repository to pip as an extra index, "
        f"then run: pip install 'accel-backend[neuron]'{bridge}"
    )


def _is_released(distribution: str) -> bool:
    """AWS numbers its own from 2, and the placeholders below that."""
    try:
        return not importlib.metadata.version(distribution).startswith(("0.", "1."))
    except importlib.metadata.PackageNotFoundError:
        return False


def _has(module: str, name: str) -> bool:
    try:
        return hasattr(importlib.import_module(module), name)
    except ImportError:
        return False
