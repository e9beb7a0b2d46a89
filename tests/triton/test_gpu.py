"""`python -m benchmarks.gpu`: its checks where there is a GPU, and its rehearsal anywhere."""

import os
import time

import pytest
import torch

from benchmarks.gpu import main
from benchmarks.gpu_checks import checks
from benchmarks.workers import Failure, outcomes

ON_A_GPU = dict(checks("cuda", 1.0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name):
    ON_A_GPU[name]()


def test_the_rehearsal_writes_the_table(tmp_path):
    names = ["pooling", "masked_pool", "argmax_over_odd_middle_axis"]
    assert main([*names, "--interpret", "--out", str(tmp_path)]) == 0
    assert "3 of 3 checks hold on Triton's interpreter" in (tmp_path / "checks.md").read_text()


def troubled(task):
    if task == "raises":
        raise ValueError("bad\nat length")
    if task == "dies":
        os._exit(3)
    time.sleep(3600 * (task == "hangs"))
    return os.getpid()


def test_a_worker_that_fails_is_replaced():
    tasks = ["first", "second", "raises", "third", "dies", "fourth"]
    found = dict(outcomes(troubled, tasks, 1, time.monotonic() + 600))
    assert found["raises"] == Failure("ValueError: bad")
    assert found["dies"] == Failure("its process ended with status 3")
    assert found["first"] == found["second"] != found["third"] != found["fourth"]


def test_the_deadline_ends_a_task_that_hangs():
    assert not dict(outcomes(troubled, ["hangs", "later"], 1, time.monotonic() + 0.5))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_says_when_there_is_no_gpu(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert "torch finds no GPU" in capsys.readouterr().err
