"""Trains a PyTorch model that holds one of our operators: a layer of L1 distances to learnt centres.

Written in PyTorch, it would store a tensor of batch x centres x features for its backward.
"""

import torch

import eingrad as eg


@eg.to_torch
@eg.op
def l1_distances(x, centres):
    return eg.compute(lambda n, c: eg.sum(lambda d: abs(x[n, d] - centres[c, d])))


class Centres(torch.nn.Module):
    def __init__(self, features, count):
        super().__init__()
        self.centres = torch.nn.Parameter(torch.randn(count, features))

    def forward(self, x):
        return torch.softmax(-l1_distances(x, self.centres), -1)


def main():
    torch.manual_seed(0)
    x = torch.randn(512, 2)
    y = torch.sin(2 * x[:, :1]) * x[:, 1:]
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), Centres(8, 32), torch.nn.Linear(32, 1))
    opt, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(400):
        opt.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        opt.step()
        losses.append(loss.item())
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
