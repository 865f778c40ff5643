"""Times greedy generation with a pretrained model against transformers, in turns.

transformers runs in float32 and in bfloat16, each as it is and compiled with a static cache. The
texts of all that compute in float32 must agree.
"""

import argparse
import statistics
import sys
import time

import torch
import transformers

from eingrad import nn
from eingrad.nn.architectures import class_for
from eingrad.nn.pretrained import read_config
from eingrad.schedules.machine import host

PROMPT = "The derivative of a sum is"
TURNS = 3


def ours(model, prompt, count):
    return lambda: list(nn.generate(model, prompt, count, model.context, temperature=0))


def theirs(name, dtype, compiled, prompt, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    settings = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    if compiled:
        # It compiles only the steps after the prompt, and on a CPU only if it is told to.
        options = transformers.CompileConfig(mode="default")
        options._compile_all_devices = True
        settings |= {"cache_implementation": "static", "compile_config": options}
    return lambda: model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def seconds_of(f):
    time.sleep(0.25)  # lets the other library's threads stop spinning
    start = time.perf_counter()
    tokens = f()
    return time.perf_counter() - start, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    torch.set_num_threads(host().threads)
    name, count, kind = options.name, options.tokens, class_for(read_config(options.name))
    prompt = nn.Tokenizer.from_pretrained(name).encode(PROMPT).tolist()
    systems = {"eingrad, float32": ours(kind.from_pretrained(name), prompt, count)}
    if kind.widens_weights:
        model = kind.from_pretrained(name, dtype="auto")
        systems["eingrad, float32 from the stored weights"] = ours(model, prompt, count)
    for dtype in ("float32", "bfloat16"):
        for compiled in [False] if options.eager else [False, True]:
            label = f"transformers, {dtype}" + ", compiled" * compiled
            systems[label] = theirs(name, dtype, compiled, prompt, count)
    first = {label: seconds_of(f) for label, f in systems.items()}
    if len({tuple(tokens) for label, (_, tokens) in first.items() if "float32" in label}) > 1:
        sys.exit("the texts differ")
    turns = [{label: seconds_of(f)[0] for label, f in systems.items()} for _ in range(TURNS)]
    rates = {label: count / statistics.median(turn[label] for turn in turns) for label in systems}
    best = max(rate for label, rate in rates.items() if label.startswith("transformers"))
    for label, rate in rates.items():
        print(
            f"{label}: {rate:.1f} tokens/s, {rate / best:.2f}x; first text {first[label][0]:.1f} s"
        )
    print(host())


if __name__ == "__main__":
    main()
