"""Trains the translation example beside the same model in PyTorch, from the same weights and batches.

    python benchmarks/translation.py pairs.tsv

The two take turns, 50 steps at a time. Each draws its own dropout masks.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

import eingrad as eg
from eingrad.schedules.machine import host

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import translate as example

TURN, SETTLE_SECONDS = 50, 0.25


class Reference(torch.nn.Module):
    def __init__(self, source_words, target_words, width=128):
        super().__init__()
        nn = torch.nn
        self.source, self.target = (
            nn.Embedding(source_words, width),
            nn.Embedding(target_words, width),
        )
        self.transformer = nn.Transformer(width, 4, 2, 2, 256, 0.1, batch_first=True)
        self.output, self.dropout = nn.Linear(width, target_words), nn.Dropout(0.1)
        angles = torch.arange(example.LONGEST)[:, None] / 10000 ** (
            torch.arange(0, width, 2) / width
        )
        self.positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    def forward(self, *batch):
        source, tokens, labels = map(torch.from_numpy, batch)
        x, y = (
            self.dropout(table(ids) + self.positions[: ids.shape[1]])
            for table, ids in ((self.source, source), (self.target, tokens))
        )
        padding, future = (
            source == example.PAD,
            self.transformer.generate_square_subsequent_mask(y.shape[1]),
        )
        h = self.transformer(
            x,
            y,
            tgt_mask=future,
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return torch.nn.functional.cross_entropy(
            self.output(h).flatten(0, 1), labels.flatten(), ignore_index=example.PAD
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    pairs = example.Pairs(options.file)
    eg.manual_seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(host().threads)
    ours, theirs = (
        kind(len(pairs.source.words), len(pairs.target.words))
        for kind in (example.Translator, Reference)
    )
    theirs.load_state_dict({name: torch.from_dlpack(x) for name, x in ours.state_dict().items()})
    our_opt, their_opt = (
        eg.optim.Adam(ours.parameters()),
        torch.optim.Adam(theirs.parameters(), fused=True),
    )

    def their_step(*batch):
        their_opt.zero_grad()
        theirs(*batch).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0, foreach=True)
        their_opt.step()

    systems = {
        "eingrad": (
            our_opt,
            lambda *batch: example.train_step(ours, our_opt, *batch),
            lambda *batch: example.loss_of(ours.eval(), *batch),
        ),
        "PyTorch": (their_opt, their_step, lambda *batch: theirs.eval()(*batch).detach()),
    }
    seconds = {name: [] for name in systems}
    for first in range(0, options.steps, TURN):
        for name, (opt, train_step, _) in systems.items():
            time.sleep(SETTLE_SECONDS)
            for step in range(first, min(first + TURN, options.steps)):
                opt.param_groups[0]["lr"], batch = (
                    example.rate(step, options.steps),
                    pairs.batch(step),
                )
                start = time.perf_counter()
                train_step(*batch)
                seconds[name].append(time.perf_counter() - start)
    for name, (_, _, loss) in systems.items():
        step_time = 1e3 * statistics.median(seconds[name])
        print(
            f"{name}: validation loss {example.validation_loss(loss, pairs):.4f}, {step_time:.1f} ms per step"
        )
    print(f"{host().name}, {host().threads} threads")


if __name__ == "__main__":
    main()
