"""Training steps on batches whose shapes change, and how soon a first result comes.

It starts from an empty cache. The shapes that are timed were not among those that it was compiled on.
"""

import itertools
import os
import tempfile
import time

import models
import numpy as np
import torch

import eingrad as eg

VOCABULARY, TAGS, WIDTH, HEADS = 2000, 17, 256, 4
TIMED, TURNS = 5, 9
SETTLE_SECONDS = 0.04


def training(library, parts, predict):
    """A step, from the same code for either library."""
    params = [p for part in parts for p in part.parameters()]
    opt = library.optim.AdamW(params, lr=1e-4, **({"fused": True} if library is torch else {}))

    def step(inputs, tags):
        loss = library.nn.functional.cross_entropy(predict(inputs).flatten(0, -2), tags.flatten())
        if library is eg:
            opt.step(eg.gradients(loss, params))
        else:
            opt.zero_grad()
            loss.backward()
            opt.step()
        return loss

    return step


def transformer(library):
    nn = library.nn
    words, positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(256, WIDTH)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
    ]
    head = nn.Sequential(*layers, nn.Linear(WIDTH, TAGS))

    def predict(tokens):
        return head(words(tokens) + positions(library.arange(tokens.shape[1])))

    return training(library, (words, positions, head), predict)


def recurrent(library):
    nn = library.nn
    words, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, TAGS)
    lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
    return training(library, (words, lstm, head), lambda tokens: head(lstm(words(tokens))[0]))


def resnet(library):
    model = models.resnet18(library, TAGS)
    return training(library, [model], model)


def sentences(rng, shape):
    return [torch.tensor(rng.integers(0, count, shape)) for count in (VOCABULARY, TAGS)]


def images(rng, shape):
    pixels = rng.standard_normal((shape[0], 3, *shape[1:]), np.float32)
    return torch.tensor(pixels), torch.tensor(rng.integers(0, TAGS, shape[0]))


# For each model: its batches, the range of each of their sizes, and how many shapes it sees at first.
MODELS = {
    transformer: (sentences, [range(3, 9), range(20, 251)], 100),
    recurrent: (sentences, [range(3, 9), range(20, 251)], 100),
    resnet: (images, [range(3, 9), range(64, 129), range(64, 129)], 20),
}


def seconds(f, *args):
    start = time.perf_counter()
    f(*args)
    return time.perf_counter() - start


def settled_seconds(f, *args):
    """Of a call that finds the caches warm, and the other library's idle threads asleep."""
    end = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < end:
        f(*args)
    return seconds(f, *args)


def changing_shapes(rng, model):
    batch, ranges, seen = MODELS[model]
    smallest, *shapes = itertools.product(*ranges)
    shapes = [shapes[k] for k in rng.permutation(len(shapes))]
    plain, theirs = model(eg), model(torch)
    step, exact = eg.jit(plain), eg.exact_shapes()(eg.jit(plain))
    batches = [batch(rng, shape) for shape in shapes[:seen]]
    first, again = (sum(seconds(step, *x) for x in batches) for _ in range(2))
    print(f"{model.__name__}, {seen} shapes: {first - again:.1f} s of compiling in all")
    ratios = []
    for shape in sorted([smallest, *shapes[seen : seen + TIMED]], key=np.prod):
        x = batch(rng, shape)
        turns = [[settled_seconds(f, *x) for f in (step, exact, theirs)] for _ in range(TURNS)]
        ours, own, eager = np.median(turns, 0)
        ratios.append((eager / ours, ours / own))
        print(
            f"{shape}: {1e3 * ours:5.1f} ms, {eager / ours:.2f}x eager, "
            f"{ours / own:.2f} of the exact program's time"
        )
    print("Geometric means: {:.2f} and {:.2f}".format(*np.exp(np.log(ratios).mean(0))))


def unrolled(steps=200):
    cell = eg.nn.Linear(64, 64)

    @eg.jit
    def step(x):
        h = x[0]
        for k in range(steps):
            h = (cell(h) + x[k]).tanh()
        return eg.gradients(h.sum(), list(cell.parameters()))

    print(
        f"A loop unrolled {steps} times, with gradients: {seconds(step, eg.ones(steps, 16, 64)):.1f} s"
    )


def first_uses(rng):
    x = eg.tensor(rng.standard_normal((24, 40), np.float32))
    uses = [eg.exp, eg.sum, lambda x: x + x, lambda x: x @ x.T, lambda x: x.softmax(1), eg.argmax]
    times = [1e3 * seconds(use, x) for use in uses]
    print(f"An operation's first use: {np.median(times):.1f} ms, and {max(times):.1f} at most")


def main():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EINGRAD_CACHE_DIR"] = cache
        rng = np.random.default_rng(0)
        first_uses(rng)
        unrolled()
        for model in MODELS:
            changing_shapes(rng, model)


if __name__ == "__main__":
    main()
