import pytest

from accel_backend.runtime import cpu
from accel_backend.runtime.cpu import processor

# A processor also runs the builds for those before it.
_LADDER = [processor.PORTABLE, processor.AVX2, processor.AVX512]
_HOST = processor.host_instructions()
RUNNABLE = _LADDER[: _LADDER.index(_HOST) + 1] if _HOST in _LADDER else [_HOST]


@pytest.fixture(params=RUNNABLE, ids=lambda instructions: instructions.name)
def instructions(request, monkeypatch):
    monkeypatch.setattr(cpu, "host_instructions", lambda: request.param)
    return request.param
