"""Models written once for both libraries: `library` is `torch` or `eingrad`."""

import zlib

import numpy as np


def initial_weights(name, shape):
    """The same for every library, by the parameter's name."""
    if len(shape) == 1:
        return np.full(shape, float(name.endswith("weight")), np.float32)
    weights = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    weights *= 0.02
    return weights


def reference_gpt(library, vocab, context, width, heads, layers, bias=False, dropout=0.0):
    """The model that `nn.GPT` is meant to be, with the same parameter names."""
    nn, F = library.nn, library.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.ln_1 = nn.LayerNorm(width, bias=bias)
            self.attn = nn.ModuleDict(
                {
                    "c_attn": nn.Linear(width, 3 * width, bias),
                    "c_proj": nn.Linear(width, width, bias),
                }
            )
            self.ln_2 = nn.LayerNorm(width, bias=bias)
            self.mlp = nn.ModuleDict(
                {
                    "c_fc": nn.Linear(width, 4 * width, bias),
                    "c_proj": nn.Linear(4 * width, width, bias),
                }
            )
            self.drop = nn.Dropout(dropout)

        def forward(self, x):
            batch, length, _ = x.shape
            parts = self.attn.c_attn(self.ln_1(x)).split(width, dim=2)
            q, k, v = (part.view(batch, length, heads, -1).transpose(1, 2) for part in parts)
            p = dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
            x = x + self.drop(self.attn.c_proj(mixed.transpose(1, 2).reshape(batch, length, width)))
            return x + self.drop(self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)))))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.wte, self.wpe = nn.Embedding(vocab, width), nn.Embedding(context, width)
            self.drop = nn.Dropout(dropout)
            self.h = nn.Sequential(*(Block() for _ in range(layers)))
            self.ln_f = nn.LayerNorm(width, bias=bias)

        def forward(self, tokens):
            x = self.drop(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]])
            return F.linear(self.ln_f(self.h(x)), self.wte.weight)

    return GPT()


def llama(library, vocab, context, width, heads, layers, hidden):
    """RMS norm, rotary positions and SwiGLU, as a user would write them with whole tensors."""
    nn, F = library.nn, library.nn.functional
    half = width // heads // 2
    angles = np.outer(np.arange(context), 10000 ** (-np.arange(half) / half)).astype(np.float32)
    cos, sin = library.tensor(np.cos(angles)), library.tensor(np.sin(angles))

    def rotated(x):
        first, second = x.split(half, dim=-1)
        return library.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
            self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
            self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
            self.down = nn.Linear(hidden, width, bias=False)

        def forward(self, x):
            batch, length, _ = x.shape
            h = self.attention_norm(x)
            q, k, v = (
                f(h).view(batch, length, heads, -1).transpose(1, 2)
                for f in (self.q, self.k, self.v)
            )
            mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
            x = x + self.o(mixed.transpose(1, 2).reshape(batch, length, width))
            h = self.mlp_norm(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    return nn.Sequential(
        nn.Embedding(vocab, width),
        *(Block() for _ in range(layers)),
        nn.RMSNorm(width, 1e-6),
        nn.Linear(width, vocab, bias=False),
    )


def resnet18(library, classes):
    nn, F = library.nn, library.nn.functional

    def convolution(inputs, outputs, window, stride):
        conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.first = convolution(inputs, outputs, 3, stride)
            self.second = convolution(outputs, outputs, 3, 1)
            self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    return nn.Sequential(
        *(convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )


def vit(library, classes, side=224, patch=16, width=192, heads=3, layers=12):
    """ViT-Ti, with a class token."""
    nn = library.nn

    class ViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, width, patch, patch)
            self.token = nn.Parameter(library.zeros(1, 1, width))
            self.positions = nn.Parameter(library.zeros(1, (side // patch) ** 2 + 1, width))
            options = {"activation": "gelu", "batch_first": True, "norm_first": True}
            self.blocks = nn.Sequential(
                *(
                    nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, **options)
                    for _ in range(layers)
                )
            )
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

        def forward(self, images):
            x = self.patches(images).flatten(2).transpose(1, 2)
            x = library.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
            return self.head(self.norm(self.blocks(x)[:, 0]))

    return ViT()
