"""Large random cases give eager's results. The random graphs are too small to be cut up much.

Triton's turn is in triton/gpu/, since its interpreter is too slow.
"""

import dataclasses
import random

import pytest

from accel_backend.runtime import cpu
from tests.large_cases import SEEDS, compare
from tests.nki.kernels import conditions

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", SEEDS)]


def test_on_the_cpu(seed, monkeypatch):
    dice, host_machine = random.Random(seed), cpu.host_machine
    machine = {"threads": dice.choice([1, 2, 3, 16, 64]), "cache_bytes": 1 << dice.randint(18, 20)}
    monkeypatch.setattr(
        cpu, "host_machine", lambda each: dataclasses.replace(host_machine(each), **machine)
    )
    compare(seed, "cpu", elements=4e6)


def test_on_the_simulator(seed):
    with conditions(cores=2):
        compare(seed, "nki", elements=4e5)
