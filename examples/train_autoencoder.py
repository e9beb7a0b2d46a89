"""Train a top-k sparse autoencoder. The backward pass is compiled too."""

import torch
import torch.nn.functional as F
from torch import nn


class SparseAutoencoder(nn.Module):
    def __init__(self, width=64, latents=512, k=8):
        super().__init__()
        self.k = k
        self.encoder = nn.Linear(width, latents)
        self.decoder = nn.Linear(latents, width)

    def forward(self, x):
        activations = self.encoder(x - self.decoder.bias).relu()
        values, latents = activations.topk(self.k)
        code = torch.zeros_like(activations).scatter(-1, latents, values)
        return F.mse_loss(self.decoder(code), x)


def main():
    torch.manual_seed(0)
    features = F.normalize(torch.randn(128, 64), dim=-1)  # each sample mixes four of these
    model = SparseAutoencoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    compiled = torch.compile(model, backend="accel")
    losses = []
    for step in range(200):
        batch = (torch.rand(256, 4, 1) * features[torch.randint(128, (256, 4))]).sum(1)
        loss = compiled(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 40 == 0:
            print(f"step {step:3}: loss {losses[-1]:.5f}")
    torch.testing.assert_close(compiled(batch), model(batch), rtol=1e-3, atol=0)
    print(f"The loss fell to {losses[-1] / losses[0]:.0%} of its first value.")


if __name__ == "__main__":
    main()
