"""Each algorithm gives eager's result, and is the one that its regime gets."""

from collections import defaultdict

import numpy as np
import pytest

from accel_backend.runtime.triton.compat.interpreter import Interpreter
from tests.triton.regimes import REGIMES, described

NAMES = [n if r.quick else pytest.param(n, marks=pytest.mark.slow) for n, r in REGIMES.items()]


@pytest.fixture
def no_races(monkeypatch):
    """The interpreter runs programs in turn, so check that their order could not matter."""
    touched, run = defaultdict(lambda: defaultdict(list)), Interpreter.run

    def observe(kind, program, argument, offsets):
        touched[argument][program].append((kind, offsets))

    def run_and_check(*args):
        touched.clear()
        run(*args)
        for by_program in touched.values():
            if any(kind == "store" for each in by_program.values() for kind, _ in each):
                own = [np.unique(np.concatenate([o for _, o in e])) for e in by_program.values()]
                assert sum(map(len, own)) == len(np.unique(np.concatenate(own)))

    monkeypatch.setattr(Interpreter, "observers", [observe])
    monkeypatch.setattr(Interpreter, "run", run_and_check)


@pytest.mark.parametrize("name", NAMES)
def test_in_the_interpreter(name, no_races):
    assert described(REGIMES[name].check("cpu")) == REGIMES[name].plan
