"""Selection stays within its budget of executed instructions, at full size."""

import pytest

from benchmarks.counts import BUILDERS, measure

BUDGETS = {"sampling": 40, "large_k": 80, "search_in_bfloat16": 120}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUDGETS)
def test_instructions_for_each_element(name):
    counts = measure(*BUILDERS[name](1.0), programs=-1)
    assert counts.launches and not counts.library_calls
    assert counts.instructions <= BUDGETS[name]
