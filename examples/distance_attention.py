"""A new kind of attention, trained with no hand-written backward.

Keys are scored by their L1 distance from the query, within a causal window, and with a penalty that
grows with their age (ALiBi). Run this file, or train it on a text of your own:

    eingrad train FILE --model examples/distance_attention.py:model
"""

import eingrad as eg
from eingrad import nn
from eingrad.nn.text import Corpus, python_reference
from eingrad.nn.training import Recipe, Trainer

WINDOW = 32


@eg.op
def distance_attention(q, k, v):
    heads, features = q.shape[1], q.shape[3]

    def score(b, h, i, j):
        distance = eg.sum(lambda d: abs(q[b, h, i, d] - k[b, h, j, d]))
        return -distance / features**0.5 - 2 ** (-8 * (h + 1) / heads) * (i - j)

    def output(b, h, i, d):
        def visible(j):
            return (j <= i) & (j > i - WINDOW)

        total = eg.logsumexp(lambda j: scores[b, h, i, j], where=visible)
        return eg.sum(lambda j: eg.exp(scores[b, h, i, j] - total) * v[b, h, j, d], where=visible)

    scores = eg.compute(score)
    return eg.compute(output)


def model(vocab, context=64, width=128, heads=4, layers=4):
    return nn.GPT(vocab, context, width, heads, layers, attention=distance_attention)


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
