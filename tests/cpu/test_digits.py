"""Long sums keep the digits that eager's do."""

import pytest
import torch

from tests.harness import traced


@pytest.mark.parametrize(
    ("left", "right"),
    [((10**6, 8), (10**6, 16)), ((10**6, 2), (10**6, 3)), ((20_000, 3), (20_000, 512))],
    ids=str,
)
@pytest.mark.parametrize("along_depth", [False, True])
def test_a_deep_product_keeps_its_digits(left, right, along_depth):
    a, b = torch.full(left, 0.1), torch.ones(right)
    a, b = (x.T.contiguous().T for x in (a, b)) if along_depth else (a, b)
    with traced() as trace:
        product = torch.compile(lambda a, b: a.T @ b, backend="accel")(a, b)
    assert trace.ran and not trace.fallbacks
    torch.testing.assert_close(product.double(), a.double().T @ b.double(), rtol=3e-5, atol=0)
