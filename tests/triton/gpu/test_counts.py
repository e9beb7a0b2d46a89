"""Selection stays within its budget of executed instructions, at full size."""

import pytest

from benchmarks.counts import BUILDERS, measure

BUDGETS = {"sampling": 40, "large_k": 80, "search_in_bfloat16": 120}
BUDGETS |= {"short_sampling": 60, "very_large_k": 80, "deep_search": 120}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUDGETS)
def test_instructions_for_each_element(name):
    counts = measure(*BUILDERS[name](1.0), programs=-1)
    assert counts.launches and counts.library_calls == (name == "deep_search")
    assert counts.instructions <= BUDGETS[name]
