"""Times greedy generation with a pretrained GPT-2 against transformers, in turns. The texts must agree."""

import argparse
import statistics
import sys
import time

import torch
import transformers

from eingrad import nn
from eingrad.schedules.machine import host

PROMPT = "The derivative of a sum is"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(host().threads)
    ours, theirs = (
        nn.GPT.from_pretrained(options.name),
        transformers.GPT2LMHeadModel.from_pretrained(options.name),
    )
    prompt, count = (
        nn.Tokenizer.from_pretrained(options.name).encode(PROMPT).tolist(),
        options.tokens,
    )
    settings = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    systems = {
        "eingrad": lambda: list(nn.generate(ours, prompt, count, ours.context, temperature=0)),
        "transformers": lambda: theirs.generate(torch.tensor([prompt]), **settings)[
            0, len(prompt) :
        ].tolist(),
    }
    if len({tuple(f()) for f in systems.values()}) > 1:
        sys.exit("the texts differ")
    seconds = {name: [] for name in systems}
    for _ in range(3):
        for name, f in systems.items():
            time.sleep(0.25)  # lets the other library's threads stop spinning
            start = time.perf_counter()
            f()
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name}: {count / statistics.median(times):.1f} tokens/s")
    print(host())


if __name__ == "__main__":
    main()
