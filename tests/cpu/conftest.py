import pytest

from accel_backend.runtime import cpu
from accel_backend.runtime.cpu import processor

# A processor also runs the builds for those before it.
_LADDER = [processor.PORTABLE, processor.AVX2, processor.AVX512]
_HOST = processor.host_instructions()
RUNNABLE = _LADDER[: _LADDER.index(_HOST) + 1] if _HOST in _LADDER else [_HOST]


def _case(instructions):
    is_spare = instructions is processor.PORTABLE and len(RUNNABLE) > 1
    return pytest.param(instructions, marks=[pytest.mark.slow] * is_spare)


@pytest.fixture(params=[*map(_case, RUNNABLE)], ids=lambda instructions: instructions.name)
def instructions(request, monkeypatch):
    monkeypatch.setattr(cpu, "host_instructions", lambda: request.param)
    return request.param
