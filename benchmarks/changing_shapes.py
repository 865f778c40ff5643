"""A tagger's training step on batches whose shapes change, and how soon a first result comes.

It starts from an empty cache. The shapes that are timed were not among those that it was compiled on.
"""

import os
import tempfile
import time

import numpy as np
import torch

import eingrad as eg

VOCABULARY, TAGS, WIDTH, HEADS = 2000, 17, 256, 4
SEEN, TIMED, TURNS = 100, 8, 15
SETTLE_SECONDS = 0.04


def tagger(library):
    """Its step, from the same code for either library."""
    nn = library.nn
    words, positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(256, WIDTH)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
    ]
    head = nn.Sequential(*layers, nn.Linear(WIDTH, TAGS))
    params = [p for part in (words, positions, head) for p in part.parameters()]
    opt = library.optim.AdamW(params, lr=1e-4, **({"fused": True} if library is torch else {}))

    def step(tokens, tags):
        logits = head(words(tokens) + positions(library.arange(tokens.shape[1])))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tags.flatten())
        if library is eg:
            opt.step(eg.gradients(loss, params))
        else:
            opt.zero_grad()
            loss.backward()
            opt.step()
        return loss

    return step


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


def changing_shapes(rng):
    def batch(shape):
        return [torch.tensor(rng.integers(0, count, shape)) for count in (VOCABULARY, TAGS)]

    shapes = [(b, t) for b in range(3, 9) for t in range(20, 251)]
    shapes = [shapes[k] for k in rng.permutation(len(shapes))]
    plain, theirs = tagger(eg), tagger(torch)
    step, exact = eg.jit(plain), eg.exact_shapes()(eg.jit(plain))
    batches = list(map(batch, shapes[:SEEN]))
    first, again = (sum(seconds(step, *x) for x in batches) for _ in range(2))
    print(f"{SEEN} shapes: {first - again:.1f} s of compiling in all")
    ratios = []
    for shape in sorted([(3, 20), *shapes[SEEN : SEEN + TIMED]], key=np.prod):
        x = batch(shape)
        turns = [[settled_seconds(f, *x) for f in (step, exact, theirs)] for _ in range(TURNS)]
        ours, own, eager = np.median(turns, 0)
        ratios.append((eager / ours, ours / own))
        print(
            f"{shape[0]} x {shape[1]:3}: {1e3 * ours:5.1f} ms, {eager / ours:.2f}x eager, "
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
        changing_shapes(rng)


if __name__ == "__main__":
    main()
