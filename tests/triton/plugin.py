"""Compiles each kernel that a test interprets, since the interpreter accepts more than Triton."""

import re

import pytest

from accel_backend.runtime.triton import InterpreterRuntime

COMPILED = set()  # without names and comments, in which the layers of a model differ


@pytest.fixture(autouse=True)
def triton_kernels_compile(monkeypatch):
    built, build = [], InterpreterRuntime.build

    def build_and_record(runtime, blueprint):
        launcher = build(runtime, blueprint)
        built.append(blueprint)
        return launcher

    monkeypatch.setattr(InterpreterRuntime, "build", build_and_record)
    yield
    for blueprint in built:
        code = re.sub(r"(?m)^#.*\n", "", blueprint.source).replace(blueprint.name, "kernel")
        if code not in COMPILED:
            _compile(blueprint)
            COMPILED.add(code)


def _compile(blueprint):
    from accel_backend.runtime.triton.compat.compiler import compile_for

    module, parameters = blueprint.module(), blueprint.parameters(blueprint.sizes)
    compile_for(getattr(module, blueprint.name), parameters, module.OPTIONS, "sm_90")
