"""Times two small programs from LiteNN's tests against PyTorch eager, in turns."""

import time

import numpy as np
import torch

import eingrad as eg


def hundred_products(library):
    a, b = library.full((100, 64000), 1.5), library.ones(64000)

    def run():
        for _ in range(100):
            a.mul_(b)

    return run


def blur(library):
    picture = library.tensor(np.random.default_rng(0).random((1, 1, 256, 256), np.float32))
    kernel = library.full((1, 1, 11, 11), 1 / 121)
    return lambda: library.nn.functional.conv2d(picture, kernel, padding=5)


def best_seconds(f):
    time.sleep(0.25)  # lets the other library's threads stop spinning
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        f()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


if __name__ == "__main__":
    for make in (hundred_products, blur):
        functions = eg.jit(make(eg)), make(torch)
        ours, theirs = np.min([list(map(best_seconds, functions)) for _ in range(3)], 0) * 1e3
        print(f"{make.__name__}: eingrad {ours:.2f} ms, PyTorch {theirs:.2f} ms")
