"""Compiled functions in threads, and in DataLoader workers after a fork."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from tests.harness import running_on, traced
from tests.parses import parses_interrupted
from tests.usage.processes import PATIENCE, exit_codes


def search(queries, corpus):
    return (queries @ corpus.T).topk(5).values


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("target", "rows", "calls"), [("cpu", 5000, 40), ("triton", 40, 2), ("nki", 40, 2)]
)
def test_threads_share_a_function_from_its_first_call(target, rows, calls, two_threads):
    inputs = [(torch.randn(32, 16), torch.randn(rows, 16)) for _ in range(4)]
    together = threading.Barrier(len(inputs))

    def work(arguments):
        together.wait()
        return [function(*arguments) for _ in range(calls)]

    with running_on(target) as options, traced() as trace, ThreadPoolExecutor(4) as pool:
        function = torch.compile(search, backend="accel", options=options)
        results = list(pool.map(work, inputs))
    for arguments, found in zip(inputs, results):
        torch.testing.assert_close(found, [search(*arguments)] * calls, rtol=1e-4, atol=1e-4)
    assert len(trace.ran) >= len(inputs) * calls


@pytest.mark.parametrize("target", ["triton", "nki"])
def test_another_thread_may_parse_python_meanwhile(target):
    arguments = torch.randn(32, 16), torch.randn(40, 16)
    with parses_interrupted(), traced() as trace:
        found = torch.compile(search, backend="accel", options={"target": target})(*arguments)
    torch.testing.assert_close(found, search(*arguments), rtol=1e-4, atol=1e-4)
    assert trace.ran
    assert gc.isenabled()


class Searches(torch.utils.data.Dataset):
    def __init__(self, trace):
        self.trace = trace
        self.function = torch.compile(search, backend="accel", options={"strict": True})
        self.queries, self.corpus = torch.randn(4, 32, 16), torch.randn(5000, 16)

    def __len__(self):
        return len(self.queries)

    def __getitem__(self, number):
        self.trace.ran.clear()
        return self.function(self.queries[number], self.corpus), len(self.trace.ran)


@pytest.mark.parametrize("compiled_in", ["the parent", "the workers"])
def test_dataloader_workers_after_a_fork(compiled_in, two_threads):
    with traced() as trace:
        data = Searches(trace)
        expected = [search(queries, data.corpus) for queries in data.queries]
        if compiled_in == "the parent":
            data[0]  # starts OpenMP's threads, which the workers will not have
        loader = DataLoader(
            data, None, num_workers=2, multiprocessing_context="fork", timeout=PATIENCE
        )
        found, launches = zip(*loader)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert all(launches)


@pytest.mark.parametrize("in_parent", [10_000, 1_000_000])
def test_a_forked_child_may_use_threads(in_parent, two_threads):
    function = torch.compile(lambda x: x * 2 + 1, backend="accel", dynamic=True)

    def job():
        for size in (10_000, 1_000_000):
            assert function(torch.ones(size)).sum() == 3 * size
        assert torch.get_num_threads() == 2

    with traced() as trace:
        function(torch.ones(in_parent))
    assert trace.ran
    assert exit_codes(job, threads=None) == [0]
    job()
