"""A loss that needs a second derivative: a network learns to solve u'' = -pi^2 sin(pi x).

With u(0) = u(1) = 0 the solution is sin(pi x), which the network is never shown. The step takes the
gradient of a loss that itself holds two nested gradients.
"""

import math

import numpy as np

import eingrad as eg
from eingrad import nn, optim

STEPS = 1500


def main():
    eg.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    opt = optim.Adam(network.parameters())

    def u(x):
        return x * (1 - x) * network(x)  # zero at both ends

    # Each point's value depends on that point alone, so the gradient of the sum is every slope.
    slope = eg.grad(lambda x: u(x).sum())
    curvature = eg.grad(lambda x: slope(x).sum())

    @eg.jit
    def step():
        x = eg.rand(128, 1)
        loss = (curvature(x) + math.pi**2 * eg.sin(math.pi * x)).square().mean()
        opt.step(eg.gradients(loss, opt.params))
        return loss

    for number in range(STEPS):
        opt.lr = optim.warmup_cosine(number, STEPS, warmup=50, peak=1e-2, final=1e-4)
        loss = step()
    x = np.linspace(0, 1, 101, dtype=np.float32)[:, None]
    error = np.abs(eg.jit(u)(x).numpy() - np.sin(np.pi * x)).max()
    print(f"loss {loss.item():.1e}; the largest error against sin(pi x) is {error:.1e}")
    return error


if __name__ == "__main__":
    main()
