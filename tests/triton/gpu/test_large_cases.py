import pytest

from tests.large_cases import SEEDS, compare


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_large_case(seed):
    compare(seed, "triton", elements=1e6, device="cuda")
