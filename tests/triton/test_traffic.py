"""The benchmark's count of bytes, and the promise that it checks."""

import pytest
import torch

from benchmarks.traffic import main, measure
from benchmarks.workloads import WORKLOADS

READ_ONCE = [name for name, workload in WORKLOADS.items() if workload.group == "topk"]


def test_counts_each_pass_over_a_streamed_row():
    x = torch.randn(2, 20000)
    traffic = measure(lambda x: x / x.amax(1, keepdim=True), [x], sampled=2)
    assert (traffic.launches, traffic.least) == (1, 2 * x.nbytes)
    assert (traffic.loaded, traffic.stored) == (2 * x.nbytes, x.nbytes)
    assert traffic.reads == traffic.passes == 2


def test_prints_a_table(capsys):
    main(["topk_rows", "--programs", "1"])
    assert "| `topk_rows` | 1 | 33.6 | 3.1 | 36.7 | 1.00 | 1.00 |" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", READ_ONCE)
def test_a_topk_reads_its_large_input_once(name):
    fn, inputs = WORKLOADS[name].build(1.0)
    large = max(inputs, key=lambda x: x.nbytes)
    passes = measure(fn, inputs, sampled=4).passes
    most = {"topk_large_k": 1.15, "filtered_search": 1.5}.get(name, 1.1)  # with the candidates
    assert 0.9 < passes < most or large.nbytes < 2 << 20  # knn_graph has only a small input
