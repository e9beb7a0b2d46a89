"""Compiles a kernel for one signature, and launches the result without Triton's dispatch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import MockTensor, mangle_type

from accel_backend.runtime.triton.blueprint import Parameter
from accel_backend.runtime.triton.compat import reductions
from accel_backend.runtime.triton.compat.interpreter import Interpreter
from lowering.printing.parsing import undisturbed


class _ReducedByBits(ASTSource):
    def hash(self) -> str:
        return f"{super().hash()}-by-bits"

    def make_ir(self, *args: Any) -> Any:
        with mock.patch.object(TritonSemantic, "reduction", reductions.reduce_by_bits):
            return super().make_ir(*args)


def compile_for(
    kernel: Any, parameters: Sequence[Parameter], options: Mapping[str, Any], arch: str | None
) -> Any:
    """For an architecture, which needs no GPU, or with None for the current GPU."""
    signature, promises = {}, {}
    for number, (name, each) in enumerate(zip(kernel.arg_names, parameters, strict=True)):
        pointer = mangle_type(MockTensor(each.dtype))
        signature[name] = pointer if each.is_pointer else pointer.removeprefix("*")
        if each.is_aligned:
            promises[number,] = [["tt.divisibility", 16]]

    def compiled(source: Any) -> Any:
        return triton.compile(source(kernel, signature, {}, promises), _target(arch), dict(options))

    with Interpreter.lock, undisturbed():
        binary = compiled(ASTSource)
        if reductions.ARE_FAULTY and reductions.are_interleaved(binary.asm["ttgir"]):
            return compiled(_ReducedByBits)
        return binary


def _target(arch: str | None) -> Any:
    if arch is None:
        return triton.runtime.driver.active.get_current_target()
    is_amd = arch.startswith("gfx")
    return GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", int(arch[3:]), 32)


def load(binary: Any, device: int) -> Callable[..., None]:
    """A function of the number of programs, the addresses and the sizes.

    The device must be the current one, both now and at each launch.
    """
    run = binary.run  # this loads it, or finds that it needs more than the GPU has
    settings = binary.function, binary.packed_metadata, None, None, None
    run, settings, takes_tuple = _native(run, settings) or (run, settings, False)
    stream, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime

    def launch(programs: int, *args: int) -> None:
        if getattr(knobs.launch_enter_hook, "calls", True):  # a profiler listens
            binary[programs, 1, 1](*args)
        elif takes_tuple:
            run(programs, 1, 1, stream(device), *settings, args)
        else:
            run(programs, 1, 1, stream(device), *settings, *args)

    return launch


def _native(run: Any, settings: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], bool] | None:
    """The C function inside a launcher, its settings, and whether it takes arguments as a tuple.

    Those differ between releases, so they are read off a trial call that launches nothing. None
    if the launcher has more to do at each call, or passes things on in another order.
    """
    needs = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if not hasattr(run, "launch") or any(getattr(run, each, 0) for each in needs):
        return None
    start, argument = (2, 1, 1, object()), object()  # the grid and the stream
    with mock.patch.object(run, "launch") as native:
        run(*start, *settings, argument)
    *given, last = native.call_args.args
    if tuple(given[:4]) != start or last not in (argument, (argument,)):
        return None
    return run.launch, tuple(given[4:]), last is not argument


def cuobjdump() -> str:
    return triton.knobs.nvidia.cuobjdump.path
