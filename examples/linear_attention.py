"""A language model with gated linear attention, written as the recurrence that defines it.

Each head keeps a matrix of what it has seen, which decays by a gate for each channel. eingrad runs
the scan as contractions over chunks of tokens, forward and backward. Train it on a text of your own:

    eingrad train FILE --model examples/linear_attention.py:model
"""

import eingrad as eg
from eingrad import nn


@eg.op
def gated_attention(q, k, v, decay):
    """Each argument is (time, batch, heads, features)."""

    def step(state, token):
        q, k, v, decay = token
        state = decay[..., None] * state + k[..., None] * v[..., None, :]
        return state, eg.einsum("bhi,bhij->bhj", q, state)

    return eg.scan(step, eg.zeros(*k.shape[1:], v.shape[-1]), (q, k, v, decay))[1]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.read = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width, bias=False))
        self.write = nn.Linear(width, width, bias=False)
        self.norm = nn.RMSNorm(width // heads)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v, gate = self.read(x).float().unflatten(-1, (4, self.heads, -1)).unbind(2)
        x = x + self.write(self.norm(gated_attention(q, k, v, gate.sigmoid())).flatten(-2))
        return x + self.mlp(x)


class LinearAttentionModel(nn.Module):
    """Maps (batch, time) tokens to logits. The decay tells it their order, so it has no positions."""

    def __init__(self, vocab, width, heads, layers):
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocab))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens.T))).transpose(0, 1)


def model(vocab, width=128, heads=2, layers=4):
    return LinearAttentionModel(vocab, width, heads, layers)
