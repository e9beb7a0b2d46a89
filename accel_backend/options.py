"""What `torch.compile(options=..., mode=...)` can ask for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

TARGETS = ("auto", "cpu", "triton", "nki")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
SWITCHES = ("strict", "verify", "frozen", "fuse_random")


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    strict: bool = False
    verify: bool = False
    mode: str = "default"
    frozen: bool = False
    fuse_random: bool = False

    @staticmethod
    def parse(options: Mapping[str, Any] | None = None, mode: str | None = None) -> "Options":
        for name, value in (options or {}).items():
            _check("option", name, ("target", *SWITCHES))
            if name in SWITCHES and not isinstance(value, bool):
                raise TypeError(f"the accel option {name!r} takes True or False, not {value!r}")
        parsed = Options(**(options or {}), mode=mode or "default")
        _check("target", parsed.target, TARGETS)
        _check("mode", parsed.mode, MODES)
        return parsed

    @property
    def autotune(self) -> bool:
        return self.mode.startswith("max-autotune")

    @property
    def cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")


def _check(kind: str, given: object, valid: Collection[str]) -> None:
    if given not in valid:
        listed = ", ".join(map(repr, valid))
        raise ValueError(f"unknown accel {kind} {given!r}; the valid ones are {listed}")
