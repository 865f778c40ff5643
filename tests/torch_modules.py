"""PyTorch modules to import: the variants that Tencent's Forward tests, each with its input shapes."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Apply(nn.Module):
    """`f(*parts, *inputs)`, where the parts are modules or parameters."""

    def __init__(self, f, *parts):
        super().__init__()
        self.f, self.count = f, len(parts)
        for k, part in enumerate(parts):
            setattr(self, f"part{k}", part)

    def forward(self, *inputs):
        return self.f(*(getattr(self, f"part{k}") for k in range(self.count)), *inputs)


def each(*modules):
    """All of them, on one input."""
    return Apply(lambda *args: tuple(module(args[-1]) for module in args[:-1]), *modules)


def filled(value, *shape):
    return nn.Parameter(torch.full(shape, value))


def iln(rho, gamma, beta, x):
    def normalized(axes):
        return (x - x.mean(axes, True)) / (x.var(axes, keepdim=True) + 1e-5).sqrt()

    return gamma * (rho * normalized((2, 3)) + (1 - rho) * normalized((1, 2, 3))) + beta


def grid_samples(x, grid):
    settings = itertools.product(
        ("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True)
    )
    return [F.grid_sample(x, 2 * grid, *setting) for setting in settings]


def upsamples(mode, *corners):
    def doubled(x):
        sizes = [2 * n for n in x.shape[2:]]
        return [
            F.interpolate(x, *how, mode, align_corners=c)
            for c in corners
            for how in ((sizes, None), (None, 2))
        ]

    return Apply(doubled)


def recurrent(kind, **options):
    return kind(28, 128, 2, batch_first=True, **options)


def chained(first, second, x, h, c):
    y, state = first(x, (h.permute(1, 0, 2).contiguous(), c.permute(1, 0, 2).contiguous()))
    return y, second(x, state)


def instance_norms(*xs):
    *norms, a, b, c, d = xs
    return [norm(x) for norm, x in zip(norms, (a, b, c, d), strict=True)]


IMAGE, SEQUENCE = (1, 3, 7, 7), (1, 28, 28)
REPEATS = (2, 1), (1, 2), (2, 3), (1, 3, 1), (2, 1, 1), (3, 2, 2), (2, 1, 1, 2), (1, 2, 3, 1)
BOTH = list(itertools.product((False, True), repeat=2))

# By name: a function that makes the module, and then a shape or a tensor for each input.
MODULES = {
    "arithmetic": (lambda: Apply(lambda a, b: (a + b, a - b, 2 - a, torch.rsub(a, b), a * b)), *[(1, 3, 64, 32)] * 2),
    "activations": (lambda: each(nn.Tanh(), nn.Sigmoid(), nn.ReLU(), nn.LeakyReLU(), Apply(lambda x: (x.clamp(-1, 1), x.floor()))), IMAGE),
    "gelu": (nn.GELU, (1, 3, 24, 24)),
    "prelu": (lambda: each(nn.PReLU(3), nn.PReLU()), (1, 3, 11, 13)),
    "in place": (lambda: Apply(lambda x: (F.leaky_relu_((x - 0.3).relu_() - 0.5) - 0.1).abs_()), (1, 3, 64, 32)),
    "softmax": (lambda: nn.Softmax(-1), IMAGE),
    "linear": (lambda: nn.Sequential(nn.Linear(10, 100), nn.Linear(100, 1)), (1, 10)),
    "addmm": (lambda: Apply(torch.addmm), *[(3, 3)] * 3),
    "bmm": (lambda: Apply(lambda a, b: (a.bmm(b), a @ b, b.transpose(1, 2).bmm(a.transpose(1, 2)))), (3, 4, 5), (3, 5, 6)),
    "conv2d": (lambda: each(*(nn.Conv2d(3, 6, 3, 2, 1, bias=bias) for bias in (True, False))), (2, 3, 32, 64)),
    "transposed conv2d": (lambda: nn.Sequential(nn.ConvTranspose2d(8, 3, (3, 5), 2, 1, 1), nn.ConvTranspose2d(3, 2, (2, 1), bias=False)), (1, 8, 32, 64)),
    "pool 2-D": (lambda: each(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1)), (1, 23, 54, 96)),
    "pool 3-D": (lambda: each(nn.MaxPool3d(3, 2, 1), nn.AvgPool3d(3, 2, 1)), (1, 14, 23, 54, 96)),
    "adaptive pool 2-D": (lambda: each(*(kind(size) for kind in (nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d) for size in ((5, 7), (None, 7)))), (1, 64, 10, 9)),
    "adaptive pool 3-D": (lambda: each(*(kind(size) for kind in (nn.AdaptiveMaxPool3d, nn.AdaptiveAvgPool3d) for size in ((7, 8, 9), (7, None, 8)))), (1, 64, 8, 9, 10)),
    "batch norm": (lambda: each(nn.BatchNorm2d(3), nn.BatchNorm2d(3, affine=False), nn.BatchNorm2d(3, track_running_stats=False)), (3, 3, 14, 32)),
    "instance norm": (lambda: Apply(instance_norms, *(nn.InstanceNorm2d(3, affine=a, track_running_stats=t) for a, t in BOTH)), *((n, 3, 7, 7) for n in (3, 4, 5, 6))),
    "layer norm, three axes": (lambda: nn.LayerNorm((3, 14, 32), elementwise_affine=False), (3, 3, 14, 32)),
    "layer norm": (lambda: nn.LayerNorm(10), (20, 5, 10)),
    "local response norm": (lambda: nn.LocalResponseNorm(5), (1, 3, 5, 7)),
    "ILN": (lambda: Apply(iln, *(filled(value, 1, 7, 1, 1) for value in (0.2, 1.3, -1.1))), (1, 7, 231, 343)),
    "AdaILN": (lambda: Apply(lambda rho, x, g, b: iln(rho, g[..., None, None], b[..., None, None], x), filled(0.9, 1, 7, 1, 1)), (1, 7, 231, 343), (1, 7), (1, 7)),
    "norm": (lambda: Apply(lambda x: x / torch.norm(x, 2, 1, True)), (1, 32, 1, 1)),
    "reductions": (lambda: Apply(lambda x: (*(x.sum(k) for k in range(4)), x.mean((2, 3)).min(0)[0].max(0, True)[0].sum())), (32, 16, 45, 12)),
    "variance": (lambda: Apply(lambda x: (x.var((1, 2, 3)), x.var((2, 3), unbiased=False, keepdim=True))), (3, 13, 41, 39)),
    "constant pad 2-D": (lambda: each(nn.ConstantPad2d((3, 0, 2, 1), 3.5), Apply(lambda x: F.pad(x.permute(0, 2, 3, 1), [1] * 4))), (1, 13, 7, 9)),
    "constant pad 3-D": (lambda: each(nn.ConstantPad3d((5, 7, 3, 0, 2, 1), 1.7), Apply(lambda x: F.pad(x.permute(0, 2, 3, 4, 1), [1] * 6))), (1, 3, 11, 22, 33)),
    "reflection pad": (lambda: nn.ReflectionPad2d((1, 1, 2, 0)), IMAGE),
    "cat and stack": (lambda: Apply(lambda x: (torch.cat([x, x], 1), torch.stack([x, x], 1))), IMAGE),
    "split": (lambda: Apply(lambda x, y: (x.split(3, 3), x.split(4, 3), x.split((2, 3, 5), 2), torch.stack(y.split(2, 1), 2))), (1, 4, 10, 9), (1, 8, 2, 3)),
    "slice": (lambda: Apply(lambda x: (x[1:, 3:-5:2, :, 7][:, 2:, ::3], x[-1, 5, 10:-10][::4, -9:-2])), (4, 64, 64, 64)),
    "index": (lambda: Apply(lambda x: x[:, [1, 5, 3, 2], [2, 3, 1, 1]]), (3, 10, 10)),
    "permute and view": (lambda: Apply(lambda a, b: (a.permute(2, 0, 1), b.view(3, 5, 4), b.transpose(0, 1).reshape(3, 5, 4))), (3, 5, 7), (5, 4, 3)),
    "expand and unsqueeze": (lambda: Apply(lambda x, y: (torch.tensor([[1.0], [2], [3]]).expand(3, 2) + x, torch.tensor([1.0, 2, 3]).unsqueeze(1) + y.unsqueeze(1))), (1, 3, 2), (1, 3)),
    "repeat": (lambda: Apply(lambda x: [x.repeat(counts) for counts in REPEATS]), (2, 3)),
    "pixel shuffle": (lambda: nn.PixelShuffle(3), (1, 9, 24, 24)),
    "nearest": (lambda: upsamples("nearest", None), (1, 1, 2, 2)),
    "bilinear": (lambda: upsamples("bilinear", True, False), (1, 128, 20, 20)),
    "trilinear": (lambda: upsamples("trilinear", False), (1, 128, 20, 20, 20)),
    "grid sample": (lambda: Apply(grid_samples), (1, 3, 5, 7), (1, 5, 10, 2)),
    "embedding bag": (lambda: nn.EmbeddingBag(5, 4, mode="sum"), torch.tensor([1, 0, 3, 1, 4]), torch.zeros(5, dtype=torch.int64)),
    "RNN": (lambda: each(recurrent(nn.RNN, bidirectional=True), recurrent(nn.RNN, nonlinearity="relu")), SEQUENCE),
    "GRU": (lambda: each(recurrent(nn.GRU, bidirectional=True), recurrent(nn.GRU)), SEQUENCE),
    "LSTM": (lambda: recurrent(nn.LSTM, bidirectional=True), SEQUENCE),
    "two LSTMs": (lambda: Apply(chained, recurrent(nn.LSTM), recurrent(nn.LSTM)), SEQUENCE, (1, 2, 128), (1, 2, 128)),
    "transformer": (lambda: nn.Transformer(32, 4, 2, 2, 48, batch_first=True), (2, 7, 32), (2, 5, 32)),
}  # fmt: skip
