"""The compiled code of each algorithm gives eager's result."""

import pytest

from tests.standin_gpu import device
from tests.triton.regimes import REGIMES, described
from tests.triton.test_regimes import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_compiled(name):
    schedules = REGIMES[name].check("cuda")
    assert described(schedules) == REGIMES[name].plan
    assert len(device.launches()) == len(schedules)
