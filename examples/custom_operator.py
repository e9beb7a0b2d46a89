"""Give a custom operator a rule, and it fuses into the topk after it, on every target.

python examples/custom_operator.py [target ...]
"""

import sys

import torch

import accel_backend


@torch.library.custom_op("example::soft_cap", mutates_args=())
def soft_cap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """Opaque to every compiler, as a call into NumPy or C++ is."""
    import numpy

    return torch.from_numpy(cap * numpy.tanh(logits.numpy() / cap))


@soft_cap.register_fake
def _(logits, cap):
    return torch.empty_like(logits)


@accel_backend.register_rule(soft_cap)
def _(logits, cap):
    return cap * torch.tanh(logits / cap)


def best_tokens(logits):
    return soft_cap(logits, 30.0).topk(8)


def main(*targets):
    torch.manual_seed(0)
    logits = 10 * torch.randn(16, 500)
    for target in targets or ("cpu", "triton", "nki"):
        options = {"target": target, "strict": True}
        found = torch.compile(best_tokens, backend="accel", options=options)(logits)
        torch.testing.assert_close(found, best_tokens(logits))
        print(f"{accel_backend.explain(best_tokens, logits, options=options)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
