"""Times the plainly written operators on a GPU, forward and backward, against an expert's form in PyTorch.

That form runs eagerly and under torch.compile, and attention also as FlexAttention. It needs a CUDA build
of PyTorch, and no network. A peer that cannot run is reported, and left out.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial

import masked
import numpy as np
import operators
import recurrences
import routed
from gpu import median_seconds
from workloads import EAGER_ONLY

import eingrad as eg
from eingrad.runtime.registry import as_device

CAP = 30
TOLERANCE = 5e-2  # of a result's largest element


@dataclass
class OnGpu:
    """`visible(table)` gives FlexAttention's mask, and `score` changes its scores."""

    operator: operators.Operator
    visible: object = None
    score: object = None


def capped(eg, q, k, v):
    scores = CAP * (operators.dot_scores(eg, q, k) / CAP).tanh()
    return operators.attend(eg, scores, v, lambda i, j: j <= i)


def capped_torch(torch, q, k, v):
    scores = CAP * (q @ k.mT * q.shape[-1] ** -0.5 / CAP).tanh()
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(later, -np.inf).softmax(-1) @ v


def workloads(tokens):
    heads, steps, blocks = (2, 16, tokens, 64), (8, tokens // 2, 16, 64), tokens // 128
    ids, allowed = masked.document_ids(tokens, 12), masked.allowed_blocks(blocks, blocks // 8 or 1)
    return {
        "capped": OnGpu(
            operators.Operator(capped, capped_torch, [heads] * 3, heads),
            lambda: lambda b, h, i, j: j <= i,
            lambda score, b, h, i, j: CAP * (score / CAP).tanh(),
        ),
        "documents": OnGpu(
            masked.masked(masked.documents, masked.documents_torch, heads, ids),
            lambda ids: lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]),
        ),
        "block_sparse": OnGpu(
            masked.masked(masked.block_sparse, masked.block_sparse_torch, heads, allowed),
            lambda allowed: lambda b, h, i, j: allowed[i // 128, j // 128],
        ),
        "gated": OnGpu(recurrences.gated_attention(steps)),
        "delta": OnGpu(recurrences.delta_rule(steps)),
        "mamba": OnGpu(recurrences.selective_scan(8, tokens // 4, tokens // 2, 16)),
        "lstm": OnGpu(recurrences.lstm_layer(100, tokens // 32, tokens // 4)),
        "experts": OnGpu(routed.routed(2 * tokens, 8, 2, tokens // 4, tokens)),
    }


def with_flex_attention(workload):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    operator = workload.operator
    tables = [torch.tensor(x, device="cuda") for x in operator.data()[4:]]
    tokens = operator.output[-2]
    mask = create_block_mask(workload.visible(*tables), None, None, tokens, tokens)
    flex = torch.compile(flex_attention)
    return replace(operator, theirs=lambda _, q, k, v, *__: flex(q, k, v, workload.score, mask))


def peers_of(name, workload, dtype):
    makers = {"eager": partial(workload.operator.torch, False, "cuda", dtype)}
    if name not in EAGER_ONLY:
        makers["compile"] = partial(workload.operator.torch, True, "cuda", dtype)
    if workload.visible:
        makers["flex"] = lambda: with_flex_attention(workload).torch(False, "cuda", dtype)
    return makers


def error_of(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    arrays = [(a.float().numpy(), b.float().cpu().numpy()) for a, b in pairs]
    return np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in arrays])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(workloads(128))}")
    parser.add_argument("--tokens", type=int, default=4096, help="which scales every size")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--alone", action="store_true", help="time no peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=10, help="in each turn")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args(argv)
    device, every = as_device("cuda"), workloads(options.tokens)
    for name in options.names or every:
        step, arguments = ours = every[name].operator.eingrad("cuda", options.dtype)
        systems, results = {"eingrad": ours}, step(*arguments)
        for peer, make in (
            {} if options.alone else peers_of(name, every[name], options.dtype)
        ).items():
            try:
                f, args = make()
                error = error_of(results, f(*args))
            except (RuntimeError, NotImplementedError) as failure:
                print(f"{name:<14}{peer:<9}cannot run: {str(failure).splitlines()[0]}")
                continue
            systems[peer] = f, args
            if not error <= TOLERANCE:
                print(f"{name:<14}{peer:<9}DIFFERS from eingrad by {error:.1e}")
        times = median_seconds(systems, options.rounds, options.calls)
        for system, seconds in times.items():
            ratio = seconds / times["eingrad"]
            print(f"{name:<14}{system:<9}{1e3 * seconds:9.3f} ms {ratio:7.2f}x eingrad's time")
        if options.profile:
            print(eg.profile(step, *arguments))
    print(f"{device.model} ({device.machine}), {options.dtype}")


if __name__ == "__main__":
    main()
