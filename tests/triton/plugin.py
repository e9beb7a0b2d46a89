"""Compiles each kernel that a test interprets, since the interpreter accepts more than Triton."""

import re

import pytest

from accel_backend.runtime.triton import InterpreterRuntime, compat
from accel_backend.runtime.triton.modules import argument_types, import_program, schedule_of

COMPILED = set()  # without names and comments, in which the layers of a model differ


@pytest.fixture(autouse=True)
def triton_kernels_compile(monkeypatch):
    loaded, load = [], InterpreterRuntime.load

    def load_and_record(runtime, programs):
        launchers = load(runtime, programs)
        loaded.extend(programs)
        return launchers

    monkeypatch.setattr(InterpreterRuntime, "load", load_and_record)
    yield
    for program in loaded:
        code = re.sub(r"(?m)^#.*\n", "", program.source).replace(program.name, "kernel")
        if code in COMPILED:
            continue
        module = import_program(program)
        arguments = argument_types(program, schedule_of(program).hints)
        compat().compile_for(getattr(module, program.name), arguments, module.OPTIONS, "sm_90")
        COMPILED.add(code)
