"""Random whole graphs give eager's results: in the IR interpreter, and on each target.

A graph that fails on a target but not on `ir` or `loops` shows a fault in that target's emitter.
`--slow` runs the long mode, whose length `--graphs` sets.
"""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.casekit import StableTopk, difference
from tests.direct import capture, fits, planned
from tests.graphs import write_program

PROGRAMS = st.randoms(use_true_random=False).map(write_program)
QUICK = {"ir": 60, "loops": 30, "cpu": 8, "triton": 8, "nki": 12}


def is_accepted(program, tensors):
    try:
        program.fn(*tensors)
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


def compare(program, target, dynamic):
    """Returns the plan that ran. A dynamic one is also called with other sizes."""
    tensors = program.tensors()
    module = capture(program.fn, tensors, dynamic)
    compiled = planned(module, tensors, target)
    calls = [tensors]
    if dynamic:
        calls += [program.tensors(lambda n, more=more: n + more * (n > 1)) for more in (12, 1)]
    for call in calls:
        if call is tensors or (fits(module, call) and is_accepted(program, call)):
            got = compiled(*call) or planned(module, call, target)(*call)
            with StableTopk():
                # Tracing itself changes the strides of a few results, whatever the backend.
                fault = difference(got, program.fn(*call)) and difference(got, module(*call))
            assert not fault, f"{fault}, with {[x.shape for x in call]}\n{program}\n{compiled}"
    return compiled


def explore(target, count, first_seed):
    tally = Counter()

    @seed(first_seed)
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(PROGRAMS, st.integers(0, 19))
    def holds(program, die):
        tally[bool(compare(program, target, dynamic=die == 13).plan.launches)] += 1

    holds()
    assert tally[True] >= tally.total() / 4, "too few graphs ran a kernel"


def test_random_graphs(target):
    explore(target, QUICK[target], 0)


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(1, 11))
def test_many_random_graphs(target, first_seed, request):
    explore(target, request.config.getoption("graphs") // 10, first_seed)
