"""A mixture-of-experts language model, with its expert layer written as the mathematics reads.

A router sends each token to two of eight feed-forward networks. Nothing here sorts, pads or drops
tokens: the compiler groups them by expert. Run this file, or train it on a text of your own:

    eingrad train FILE --model examples/experts.py:model
"""

import eingrad as eg
from eingrad import nn
from eingrad.nn.text import Corpus, python_reference
from eingrad.nn.training import Recipe, Trainer


@eg.op
def mixture(x, chosen, gates, up, down):
    """For each token, the gated sum of what its chosen experts make of it."""
    hidden = eg.compute(lambda b, t, s, h: eg.sum(lambda d: x[b, t, d] * up[chosen[b, t, s], h, d]))
    active = nn.functional.gelu(hidden)
    return eg.compute(
        lambda b, t, d: eg.sum(
            lambda s, h: gates[b, t, s] * active[b, t, s, h] * down[chosen[b, t, s], d, h]
        )
    )


class Experts(nn.Module):
    """Takes the place of a transformer's feed-forward layer, and does as much work for a token."""

    def __init__(self, width, experts, chosen):
        self.chosen, hidden = chosen, 4 * width // chosen
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(0.02 * eg.randn(experts, hidden, width))
        self.down = nn.Parameter(0.01 * eg.randn(experts, width, hidden))

    def forward(self, x):
        scores, chosen = self.router(x).topk(self.chosen)
        return mixture(x, chosen, scores.softmax(-1), self.up, self.down)


def model(vocab, context=64, width=128, heads=4, layers=4, experts=8, chosen=2):
    gpt = nn.GPT(vocab, context, width, heads, layers)
    for block in gpt.h:
        block.mlp = Experts(width, experts, chosen)
    return gpt


def main():
    eg.manual_seed(0)
    corpus, recipe = Corpus(python_reference(), context=64), Recipe(steps=150, warmup=20, lr=3e-3)
    trainer = Trainer(model(corpus.vocabulary.size, layers=2), recipe)
    before = trainer.validation_loss(corpus)
    for _ in range(recipe.steps):
        trainer.step(corpus)
    after = trainer.validation_loss(corpus)
    print(f"validation loss: {before:.2f} before, {after:.2f} after {recipe.steps} steps")
    return before, after


if __name__ == "__main__":
    main()
