"""`accel doctor`: what each target finds on this machine, and whether a kernel runs on it."""

import importlib.metadata
import platform
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from accel_backend.nki import sdk
from accel_backend.runtime import cache
from accel_backend.runtime.cpu import compiler, processor
from accel_backend.tools.explanation import explain


@dataclass(frozen=True)
class Findings:
    facts: dict[str, str]
    advice: str  # what to install if the trial fails
    device: str = "cpu"


def examine() -> bool:
    """Print the findings. True if the cpu target, which every user needs, works."""
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"accel {_version('accel-backend')}, torch {torch.__version__}, {system}")
    print(f"kernel cache: {cache.folder()}")
    works = {}
    for target, find in _FINDERS.items():
        findings = find()
        works[target], outcome = _trial(target, findings.device)
        print(f"\n{target}: {'works' if works[target] else 'does not work'}")
        advice = {} if works[target] else {"to fix": findings.advice}
        for name, text in (findings.facts | {"trial": outcome} | advice).items():
            print(f"  {name:10}{text}", flush=True)
    return works["cpu"]


def _cpu() -> Findings:
    vectors = processor.host_instructions().name
    return Findings(
        {"compiler": _compiler(), "processor": vectors, "threads": str(torch.get_num_threads())},
        "install gcc or clang (Debian: apt install gcc), or name a compiler in CC",
    )


def _triton() -> Findings:
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    return Findings(
        {"triton": _version("triton"), "GPUs": ", ".join(gpus) or "none"},
        "pip install 'triton>=3.6,<3.9'",
        "cuda" if gpus else "cpu",
    )


def _nki() -> Findings:
    devices = sorted(path.name for path in Path("/dev").glob("neuron*"))
    facts = {
        "devices": ", ".join(devices) or "none",
        "chip": sdk.chip_name() + ("" if devices else ", simulated"),
        "SDK": sdk.what_to_install(sdk.device_type()) or f"nki {_version('nki')}",
    }
    return Findings(facts, "the simulator is part of accel: install accel again")


_FINDERS: dict[str, Callable[[], Findings]] = {"cpu": _cpu, "triton": _triton, "nki": _nki}


def _trial(target: str, device: str) -> tuple[bool, str]:
    def sample(scores: torch.Tensor) -> torch.Tensor:
        return scores.masked_fill(scores > 200, 0).topk(4).indices

    scores = torch.arange(256.0, device=device).view(4, 64)
    options: dict[str, Any] = {"target": target, "strict": True}
    try:
        found = torch.compile(sample, backend="accel", options=options)(scores)
        notes = explain(sample, scores, options=options)._notes
    except Exception as error:  # whatever it is, it is the diagnosis
        return False, f"{type(error).__name__}: {error}".partition("\n")[0]
    if not found.equal(sample(scores)):
        return False, "a fused topk gave a wrong result"
    return True, "; ".join(["a fused topk gave eager's result", *notes])


def _compiler() -> str:
    try:
        command = compiler.command()
        version = compiler.version(command).partition("\n")[0]
        threads = "with OpenMP" if compiler.has_openmp(command) else "no OpenMP, so one thread"
    except compiler.CompilerError as error:
        return str(error).partition("\n")[0]
    return f"{shlex.join(command)}: {version}, {threads}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
