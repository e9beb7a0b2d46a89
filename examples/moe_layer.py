"""A mixture-of-experts layer. Its router, from the product to the weights, is one kernel."""

import torch
import torch.nn.functional as F
from torch import nn

import accel_backend


class MixtureOfExperts(nn.Module):
    def __init__(self, width=128, hidden=64, experts=16, active=2):
        super().__init__()
        self.active = active
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        weights, chosen = scores.topk(self.active)
        weights = weights / weights.sum(-1, keepdim=True)
        gates = torch.zeros_like(scores).scatter(-1, chosen, weights)
        # Every expert sees every token, which keeps the shapes static and suits small layers.
        hidden = F.silu(torch.einsum("tw,ewh->teh", x, self.up)) * gates[..., None]
        return x + hidden.flatten(1) @ self.down.flatten(0, 1), chosen


@torch.no_grad()
def main():
    torch.manual_seed(0)
    layer, tokens = MixtureOfExperts(), torch.randn(256, 128)
    output, chosen = torch.compile(layer, backend="accel")(tokens)
    torch.testing.assert_close((output, chosen), layer(tokens), rtol=1e-4, atol=1e-4)
    print(accel_backend.explain(layer, tokens))
    print("\ntokens for each expert, as in eager:", chosen.flatten().bincount().tolist())


if __name__ == "__main__":
    main()
