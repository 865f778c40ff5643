"""Each case's computation, from its inputs to its results by name. Gradients are taken generically."""

import math

import numpy as np
from conformance_cases import CASES, array

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim


def classified(y, labels, **more):
    return {"y": y, "loss": F.cross_entropy(y.reshape(len(labels), -1), labels), **more}


def mlp(x, labels, w1, b1, w2, b2):
    return classified(F.linear(F.relu(F.linear(x, w1, b1)), w2, b2), labels)


def adam_step(params, grads):
    opt = optim.Adam(list(params.values()), lr=0.01)
    opt.step(grads)
    return {f"new_{name}": p for name, p in params.items()}


def clipped_adam_step(x, labels, **params):
    grads = eg.grad(lambda params: mlp(x, labels, **params)["loss"])(params)
    clipped = optim.clip_grad_norm(list(grads.values()), 1.0)
    new = adam_step(params, clipped)
    named = {f"clipped_{name}": grad for name, grad in zip(params, clipped, strict=True)}
    return named | new | {f"{name}_first2": new[name][:2] for name in ("new_w1", "new_b1")}


def given_adam_step(**inputs):
    params = {name: x for name, x in inputs.items() if not name.startswith("g_")}
    return adam_step(params, [inputs[f"g_{name}"] for name in params])


def masked_rows(x, valid_lens):
    rows = x.flatten(0, 1)
    return rows, F.sequence_mask(
        rows, valid_lens.repeat_interleave(len(rows) // len(valid_lens)), 0.1
    )


def straight_through(x, valid_lens):
    rows, masked = masked_rows(x, valid_lens)
    return rows + (masked - rows).detach()


def attention(q, k, v, valid_lens):
    return F.masked_softmax(q.bmm(k.transpose(1, 2)) / math.sqrt(q.shape[-1]), valid_lens).bmm(v)


def multi_head(q, k, v, valid_lens, heads, wq, wk, wv, wo):
    parts = (
        F.linear(x, w).unflatten(-1, (heads, -1)).transpose(1, 2).flatten(0, 1)
        for x, w in ((q, wq), (k, wk), (v, wv))
    )
    mixed = attention(
        *parts, None if valid_lens is None else valid_lens.repeat_interleave(heads, 0)
    )
    return F.linear(mixed.unflatten(0, (-1, heads)).transpose(1, 2).flatten(2), wo)


def transformer(ids, labels, table, valid_lens=None, mask=None, memory=None, **weights):
    def of(prefix):
        return {
            name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)
        }

    h = nn.PositionalEncoding()(F.embedding(ids, table) * 4)

    def sublayer(kind, h, w):
        if kind == "ffn":
            return F.linear(F.linear(h, w["w1"], w["b1"]).relu(), w["w2"], w["b2"])
        source, lengths = (h, valid_lens) if kind == "self_attn" else (memory, None)
        return multi_head(h, source, source, lengths, 4, **w)

    kinds = ["self_attn", "ffn"] if memory is None else ["self_attn", "cross_attn", "ffn"]
    for block in ("block0", "block1"):
        for number, kind in enumerate(kinds, 1):
            norm, change = of(f"{block}.norm{number}."), sublayer(kind, h, of(f"{block}.{kind}."))
            h = F.layer_norm(h + change, (16,), norm["gamma"], norm["beta"])
    if mask is not None:
        return {"y": h, "loss": F.masked_cross_entropy(h.flatten(0, 1), labels, mask)}
    return classified(
        h if memory is None else F.linear(h, weights["out.w"], weights["out.b"]), labels
    )


def outer_products(a, b):
    o = eg.einsum("ni,nj->nij", a, b[:2])
    f = o.flatten().clone()
    f[0] = 171
    return {"o0": o[0], "o1": o[1], "head": f[0:9], "tail": f[9:18]}


def matvec_into_slices(x, a):
    y = eg.zeros_like(x)
    for i, j in np.ndindex(x.shape[:2]):
        y[i, j] = a @ x[i, j]
    return y


def softmax_from_primitives(x):
    e = (x - x.max(1, keepdim=True).values).exp()
    return {"picked": (e / e.sum(1, keepdim=True))[[0, 0, 1], [0, 1, 2]]}


def comparisons(a, b):
    results = {name: getattr(eg, name)(a, b) for name in ("gt", "lt", "ge", "le", "eq", "ne")}
    logic = {"both": eg.logical_and(a >= b, a <= b), "either": (a > b) | (a < b)}
    return results | logic | {"nonneg": a >= 0, "kept": eg.where(a >= 0, a, 0)}


COMPUTATIONS = {
    "matmul_2d bmm_batch2": lambda x, w, wt: {"y": x @ w, "y_t": x @ wt.mT},
    "add_transposed_operand": lambda x, w, wt: {"y": x + w, "y_t": x + wt.T},
    "mlp_backward": mlp,
    "mlp_clip_adam_step": clipped_adam_step,
    "adam_step_given_gradients": given_adam_step,
    "transpose_reshape": lambda x: {
        "t": x.T,
        "t_reshaped": x.T.reshape(3, 4),
        "x_reshaped": x.reshape(4, 3),
    },
    "reshape_inferred_dim": lambda x: {
        "flat": x.T.reshape(-1),
        "middle": x.T.reshape(2, -1, 3),
        "leading": x.T.reshape(-1, 3, 2),
    },
    "transpose_reshape_mlp_backward": lambda x, **rest: mlp(x.T.reshape(-1, 2), **rest),
    "repeat_interleave_1d": lambda x: eg.repeat_interleave(x, 2, dim=0),
    "sequence_mask_per_batch sequence_mask_per_row": lambda x, valid_lens: masked_rows(
        x, valid_lens
    )[1],
    "sequence_mask_straight_through": straight_through,
    "softmax_last_axis": lambda x: x.softmax(-1),
    "masked_softmax_per_batch": lambda x, valid_lens: F.masked_softmax(x, valid_lens),
    "masked_softmax_backward": lambda x, valid_lens, labels: classified(
        F.masked_softmax(x, valid_lens), labels
    ),
    "bmm_backward": lambda x, w, labels: classified(eg.bmm(x, w), labels),
    "matmul_scalar_div_backward": lambda x, w, labels: classified(x @ w / 10, labels),
    "attention_backward": lambda labels, **rest: classified(attention(**rest).softmax(-1), labels),
    "dropout_all_residual_backward": lambda x: F.dropout(x, 1.0) + x,
    "permute_reshape_matmul": lambda x, w: {
        "rows": (rows := x.permute(2, 0, 1, 3).reshape(-1, 5)),
        "y": rows @ w,
    },
    "multi_head_attention_backward": lambda labels, **rest: classified(
        multi_head(heads=2, **rest), labels
    ),
    "embedding_backward embedding_repeated_index_backward": lambda ids, table: F.embedding(
        ids, table
    ),
    "positional_encoding_batched": lambda x: nn.PositionalEncoding()(x),
    "broadcast_mul_shared_backward": lambda a, b, gamma: a * gamma + b * gamma,
    "matmul_shared_left_backward": lambda x, w1, w2: x @ w1 + x @ w2,
    "softmax_residual_backward": lambda x: x.reshape(2, 3) + x.softmax(-1).reshape(2, 3),
    "layer_norm_backward": lambda x, gamma, beta, labels: classified(
        F.layer_norm(x, (6,), gamma, beta), labels
    ),
    "mean_last_axis": lambda x: x.mean(1),
    "variance_last_axis": lambda x: x.var(1, correction=0),
    "cross_entropy_mean_backward": lambda logits, labels: classified(logits, labels),
    "masked_cross_entropy_backward masked_cross_entropy_all_masked": lambda logits, labels, mask: {
        "loss": F.masked_cross_entropy(logits, labels, mask)
    },
    "scalar_mul_backward": lambda x: x * 2,
    "transformer_encoder_backward transformer_encoder_masked_backward": transformer,
    "transformer_decoder_backward": transformer,
    "normalize_by_sum_scalar_input": lambda a, b, c: (a + b + c) / (a + b + c).sum(),
    "slice_matmul_matvec": lambda a, b: {
        "top": b[0:2],
        "product": a @ b[0:2].T,
        "last": b[2],
        "matvec": a @ b[2],
        "a_t": a.T,
    },
    "batched_outer_set_element": outer_products,
    "linear_forward": lambda x, w, b: F.linear(x, w, b),
    "slice_assignment_matvec": matvec_into_slices,
    "softmax_from_primitives": softmax_from_primitives,
    "comparisons_and_logic": comparisons,
    "pad_columns": lambda x: F.pad(x, (1, 2)),
    "pad_rows_and_columns": lambda x: F.pad(x, (2, 0, 2, 0)),
    "conv2d_row_kernel conv2d_batch_channels": lambda x, w: F.conv2d(x, w),
    "conv2d_stride2": lambda x, w: F.conv2d(x, w, stride=2),
    "conv2d_same_padding_flatten": lambda x, w, b: F.conv2d(x, w, b, padding=1).flatten(1),
    "max_pool2d_backward": lambda x: F.max_pool2d(x, 2),
    "dilate_columns": lambda x: eg.dilate(x, [3]),
    "dilate_rows_and_columns": lambda x: eg.dilate(x, (3, 2)),
    "conv3d_stride1": lambda x, w: F.conv3d(x, w),
    "max_pool3d_backward_ties": lambda x: F.max_pool3d(x, 2),
    "add_same_shape": lambda a, b: a + b,
    "add_scaled": lambda a, b: eg.add(a, b, alpha=0.5),
}
BY_ID = {name: f for names, f in COMPUTATIONS.items() for name in names.split()}


def check(actual, case, name):
    entry = case["expected"][name]
    assert (actual.shape, actual.dtype) == (tuple(entry["shape"]), entry["dtype"]), name
    assert np.abs(actual.numpy().astype(float) - array(entry)).max() <= entry.get(
        "atol", case["atol"]
    ), name


def check_case(name, device):
    case = CASES[name]

    def results(dy=None, **inputs):
        found = BY_ID[name](**inputs)
        found = found if isinstance(found, dict) else {"y": found}
        wanted = [key for key in case["expected"] if key.startswith("grad_")]
        if wanted:
            targets = [(inputs | found)[key.removeprefix("grad_")] for key in wanted]
            found |= zip(
                wanted, eg.gradients(found["loss" if dy is None else "y"], targets, dy), strict=True
            )
        return found

    # An optimizer is made outside jit, and compiles its own step.
    found = (results if "adam" in name else eg.jit(results))(
        **{key: eg.tensor(array(x), device=device) for key, x in case["inputs"].items()}
    )
    for key in case["expected"]:
        assert found[key].device == device
        check(found[key], case, key)
