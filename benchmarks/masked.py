"""Attention under a mask that data decides, against PyTorch's fused kernel on just the visible part."""

from dataclasses import dataclass

import numpy as np
from operators import Operator, attend, dot_scores


@dataclass
class Masked(Operator):
    """Its last input is the mask's data, `table`."""

    table: np.ndarray = None

    def data(self):
        return [*super().data(), self.table]


def documents(eg, q, k, v, ids):
    return attend(eg, dot_scores(eg, q, k), v, lambda i, j: (j <= i) & (ids[i] == ids[j]))


def documents_torch(torch, q, k, v, ids):
    lengths = ids.unique_consecutive(return_counts=True)[1].tolist()
    parts = zip(*(x.split(lengths, -2) for x in (q, k, v)), strict=True)
    fused = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([fused(*part, is_causal=True) for part in parts], -2)


def block_sparse(eg, q, k, v, allowed):
    b = q.shape[-2] // len(allowed)
    return attend(eg, dot_scores(eg, q, k), v, lambda i, j: allowed[i // b, j // b])


def block_sparse_torch(torch, q, k, v, allowed):
    """Each row of blocks allows equally many, so one call serves them all, with no padding."""
    count, width = len(allowed), q.shape[-1]
    chosen = allowed.nonzero()[:, 1]
    heads = q.shape[:-2].numel()
    keys, values = (
        x.view(heads, count, -1).index_select(1, chosen).view(heads, count, -1, width)
        for x in (k, v)
    )
    queries = q.view(heads, count, -1, width)
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values).view(q.shape)


def document_ids(tokens, count):
    """Number the tokens by their document. The cuts fall anywhere."""
    cuts = np.random.default_rng(0).choice(np.arange(1, tokens), count - 1, replace=False)
    return np.searchsorted(np.sort(cuts), np.arange(tokens), "right")


def allowed_blocks(count, per_row):
    """Allow each row its own block, and others at random."""
    ranks = np.random.default_rng(0).random((count, count)) - np.eye(count)
    return ranks.argsort().argsort() < per_row


def masked(ours, theirs, shape, table):
    return Masked(ours, theirs, [shape] * 3, shape, constants=1, table=table)


PACKED = (1, 8, 4096, 64)
MASKED = {
    "documents": masked(documents, documents_torch, PACKED, document_ids(4096, 12)),
    "block_sparse": masked(block_sparse, block_sparse_torch, PACKED, allowed_blocks(64, 8)),
}
