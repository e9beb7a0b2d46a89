"""The compiled code of each algorithm gives eager's result."""

import runpy
from unittest import mock

import pytest
import torch
import triton
from triton.language.semantic import TritonSemantic

from tests.harness import check
from tests.standin_gpu import device
from tests.triton.regimes import REGIMES, described
from tests.triton.test_regimes import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_compiled(name):
    schedules = REGIMES[name].check("cuda")
    assert described(schedules) == REGIMES[name].plan
    assert len(device.launches()) == len(schedules)


def test_a_saved_kernel_reduces_the_right_lanes(tmp_path):
    regime = REGIMES["two_dimensions_in_a_row"]
    inputs = [x.cuda() for x in regime.inputs()]
    (launch,) = check(regime.fn, inputs, target="triton", device="cuda").ran
    (path := tmp_path / "kernel.py").write_text(launch.runtime.standalone(launch.program))
    restored = mock.patch.object(TritonSemantic, "reduction", TritonSemantic.reduction)
    with restored, triton.knobs.compilation.scope():
        values = runpy.run_path(str(path))["launch"](*inputs)[0]
    assert torch.equal(values, regime.fn(*inputs)[0])
