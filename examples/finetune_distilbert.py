"""Fine-tunes DistilBERT to classify texts, on batches with no padding: each has texts of one length.

    python examples/finetune_distilbert.py texts.tsv [--steps 300] [--pytorch]

Each line of the file is a label, a tab and a text. Nearly every batch has a shape of its own, and one
program serves them. `--pytorch` takes the same steps in PyTorch, to compare the time.
"""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import eingrad as eg
import eingrad.nn.functional as F

MODEL, BATCH, RATE = "distilbert/distilbert-base-uncased", 16, 3e-5


def batches_of(rows, labels):
    """Pairs of tokens and labels, in a random order."""
    by_length = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        by_length[len(row)].append((row, label))
    batches = [
        tuple(map(torch.tensor, zip(*group[start : start + BATCH], strict=True)))
        for group in by_length.values()
        for start in range(0, len(group), BATCH)
    ]
    return random.Random(0).sample(batches, len(batches))


def our_step(original):
    model = eg.from_torch(original)
    opt = eg.optim.AdamW(model.parameters(), lr=RATE)

    @eg.jit
    def step(tokens, labels):
        loss = F.cross_entropy(model(tokens).logits, labels)
        opt.step(eg.gradients(loss, opt.params))
        return loss

    return step


def pytorch_step(model):
    opt = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def step(tokens, labels):
        opt.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).logits, labels)
        loss.backward()
        opt.step()
        return loss

    return step


def train(make_step, model, batches, steps):
    start = time.perf_counter()
    step = make_step(model.train())
    taken = [batches[number % len(batches)] for number in range(steps)]
    losses = [step(*batch).item() for batch in taken]
    first, last = (sum(part) / len(part) for part in (losses[:20], losses[-20:]))
    print(
        f"{steps} steps in {len({tokens.shape for tokens, _ in taken})} shapes took "
        f"{time.perf_counter() - start:.0f} s in all. The loss went from {first:.3f} to {last:.3f}."
    )
    return first, last


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pytorch", action="store_true")
    options = parser.parse_args()
    lines = options.file.read_text("utf-8-sig").splitlines()
    names, texts = zip(*(line.split("\t", 1) for line in lines if line.strip()), strict=True)
    classes = sorted(set(names))
    rows = AutoTokenizer.from_pretrained(MODEL)(list(texts), truncation=True)["input_ids"]
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(classes))
    batches = batches_of(rows, map(classes.index, names))
    train(pytorch_step if options.pytorch else our_step, model, batches, options.steps)


if __name__ == "__main__":
    main()
