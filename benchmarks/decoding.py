"""Times batch-1 decoding against the memory's bandwidth, with float32 and bfloat16 weights.

The models have random weights, and are several times larger than any cache.
"""

import statistics
import time

from peak import read_bandwidth

import eingrad as eg
from eingrad import nn
from eingrad.schedules.machine import host

# The vocabulary, context, width, heads and layers
MODELS = {"GPT-2 124M": (50257, 1024, 768, 12, 12), "wide": (32003, 1024, 2080, 20, 6)}
TOKENS, TURNS = 40, 5


def decoder(sizes, dtype):
    """A function that decodes some tokens and gives the seconds for each, and the bytes that each reads."""
    model = nn.GPT(*sizes, bias=True).eval().to(dtype)
    weights = [x for x in model.parameters() if x is not model.wpe.weight]
    tokens = nn.generate(model, [0], TOKENS * (TURNS + 1), model.context, temperature=0)

    def turn():
        start = time.perf_counter()
        for _ in range(TOKENS):
            next(tokens)
        return (time.perf_counter() - start) / TOKENS

    turn()  # compiles
    return turn, sum(x.numel() * x.dtype.itemsize for x in weights)


def main():
    for name, sizes in MODELS.items():
        decoders = {dtype: decoder(sizes, dtype) for dtype in (eg.float32, eg.bfloat16)}
        rates, bandwidths = {dtype: [] for dtype in decoders}, []
        for _ in range(TURNS):  # on a shared host the bandwidth drifts, so it takes turns too
            bandwidths.append(read_bandwidth())
            for dtype, (turn, _) in decoders.items():
                rates[dtype].append(1 / turn())
        bandwidth = statistics.median(bandwidths)
        for dtype, (_, nbytes) in decoders.items():
            rate = statistics.median(rates[dtype])
            share = f"{nbytes * rate / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
            print(f"{name}, {dtype}: {rate:.1f} tokens/s, {share}")
    print(host())


if __name__ == "__main__":
    main()
