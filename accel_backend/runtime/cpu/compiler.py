"""Finds the C compiler, and turns a kernel's source into a cached shared library."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from accel_backend.runtime import cache as kernel_cache
from lowering.targets.cpu import HEADERS

log = logging.getLogger(__name__)

FLAGS = (
    "-std=gnu11", "-O2", "-shared", "-fPIC", "-pipe", "-w", "-Wno-psabi",
    # Eager rounds a product before it adds, and wraps integers that overflow.
    "-ffp-contract=off", "-fwrapv",
    "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing",
)  # fmt: skip
Command = tuple[str, ...]


class CompilerError(Exception):
    """The first line names the compiler and the cause; any others are its own words."""


def command() -> Command:
    """`CC`, which may carry arguments, or else the first usual compiler that is installed."""
    if chosen := os.environ.get("CC", "").strip():
        try:
            return (chosen,) if os.path.isfile(chosen) else tuple(shlex.split(chosen))
        except ValueError as error:
            raise CompilerError(f"the C compiler {chosen!r} cannot be run: {error}") from error
    return (next(filter(shutil.which, ("cc", "gcc", "clang")), "cc"),)


@cache
def version(compiler: Command) -> str:
    return _run(compiler, ["--version"])


@cache
def headers() -> dict[str, str]:
    return {f"accel/{path.name}": path.read_text() for path in sorted(HEADERS.glob("accel/*.h"))}


def identity() -> str | None:
    """A digest of the compiler's command and version, or None if it cannot be run."""
    try:
        return _identity(command())
    except CompilerError:
        return None


def library_for(source: str, flags: Sequence[str]) -> Path:
    """With no compiler to run, what any compiler has built of this source will do."""
    if not identity() and (built := kernel_cache.found(_ingredients(source, flags), ".so")):
        return built[0]
    return build(command(), source, flags)


def load(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library_for(source, flags)))
    except OSError as error:
        summary = f"what the C compiler {shlex.join(command())} built cannot be loaded"
        raise CompilerError(f"{summary}\n{error}") from error


def build(compiler: Command, source: str, flags: Sequence[str]) -> Path:
    def compile_to(library: Path) -> None:
        arguments = [*flags, f"-I{HEADERS}", "-x", "c", "-", "-o", str(library), "-lm"]
        try:
            _run(compiler, ["-fopenmp", *arguments], source)
        except CompilerError:
            if has_openmp(compiler):
                raise
            _run(compiler, arguments, source)
        if not library.exists():
            raise CompilerError(f"the C compiler {shlex.join(compiler)} wrote no library")

    return kernel_cache.fetch(_ingredients(source, flags), f".{_identity(compiler)}.so", compile_to)


def _ingredients(source: str, flags: Sequence[str]) -> tuple[str, ...]:
    return source, platform.machine(), *flags, *headers().values()


def _identity(compiler: Command) -> str:
    return hashlib.sha256(ascii((compiler, version(compiler))).encode()).hexdigest()[:12]


@cache
def has_openmp(compiler: Command) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-shared", "-fPIC", "-x", "c", "-", "-o", os.path.join(folder, "probe.so")]
        _run(compiler, arguments, "int probe;")
        try:
            _run(compiler, ["-fopenmp", *arguments], "int probe;")
        except CompilerError:
            log.warning("%s has no OpenMP, so kernels will use one thread", shlex.join(compiler))
            return False
    return True


def _run(compiler: Command, arguments: Sequence[str], source: str = "") -> str:
    name = shlex.join(compiler)
    try:
        done = subprocess.run(
            [*compiler, *arguments], input=source, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        hint = "install one, or name it in CC"
        raise CompilerError(
            f"the C compiler {name} cannot be run ({error.strerror}): {hint}"
        ) from error
    if done.returncode:
        raise CompilerError(f"the C compiler {name} failed\n{done.stderr[:2000]}".rstrip())
    return done.stdout
