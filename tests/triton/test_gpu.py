"""`python -m benchmarks.gpu`: its checks where there is a GPU, and its rehearsal anywhere."""

import pytest
import torch

from benchmarks.gpu import checks, main

ON_A_GPU = dict(checks("cuda", 1.0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name):
    ON_A_GPU[name]()


def test_the_rehearsal_writes_the_table(tmp_path):
    names = ["pooling", "masked_pool", "argmax_over_odd_middle_axis"]
    assert main([*names, "--interpret", "--out", str(tmp_path)]) == 0
    assert "3 of 3 checks hold on Triton's interpreter" in (tmp_path / "checks.md").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_says_when_there_is_no_gpu(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert "torch finds no GPU" in capsys.readouterr().err
