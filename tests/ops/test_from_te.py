"""`from_te` against TVM's own build of the same expressions, and against finite differences."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

import eingrad as eg

nn = topi.nn
IMAGE, LAST = (1, 4, 5, 5), (1, 5, 5, 4)


def by_tvm(inputs, outputs, arrays):
    built = tvm.compile(te.create_prim_func([*inputs, *outputs]), "llvm")
    results = [tvm.runtime.empty([int(n) for n in y.shape], str(y.dtype.dtype)) for y in outputs]
    built(*map(tvm.runtime.tensor, arrays), *results)
    return [result.numpy() for result in results]


def axis(start, stop):
    return te.reduce_axis((start, stop), "k")


def rows(x, reducer, start=0, where=None):
    k = axis(start, x.shape[1])
    return te.compute(x.shape[:1], lambda i: reducer(x[i, k], axis=k, where=where and where(i, k)))


def reducer(combine, start):
    return te.comm_reducer(combine, lambda dtype: tirx.const(start, dtype))


def arg_reduction(x, keeps_left, where=None):
    pair = te.comm_reducer(
        lambda a, b: tuple(tirx.Select(keeps_left(a[1], b[1]), a[n], b[n]) for n in range(2)),
        lambda index, value: (tirx.const(-1, index), te.min_value(value)),
    )
    k = axis(0, x.shape[1])
    return te.compute(
        x.shape[:1],
        lambda i: pair((k.var, te.floor(x[i, k])), axis=k, where=where and where(i, k)),
    )


def each(f):
    return lambda *xs: te.compute(xs[0].shape, lambda i: f(*(x[i] for x in xs)))


def divisions(a, b):
    b = b - 5
    forms = tirx.floordiv, tirx.floormod, tirx.truncdiv, tirx.truncmod
    return *(f(7 * a - 11, b) for f in forms), (a << 2) ^ ~b, (b >> 1) & a | 8


def intrinsics(x):
    inside, above = te.sigmoid(x), te.abs(x) + 1.5
    anywhere = "exp exp2 exp10 erf tanh sin cos tan sinh cosh atan asinh floor ceil trunc round"
    return (
        *(getattr(tirx, name)(x) for name in anywhere.split()),
        *(getattr(tirx, name)(inside) for name in ("asin", "acos", "atanh")),
        *(getattr(tirx, f)(above) for f in ("log", "log2", "log10", "log1p", "sqrt", "acosh")),
        *(f(above, x) for f in (tirx.power, tirx.atan2, tirx.hypot, tirx.copysign)),
        tirx.round(te.floor(3 * x) + 0.5),
        (3 * x).astype("int8").astype("float32"),
    )


def lets(x):
    a, b = tirx.Var("a", "float32"), tirx.Var("b", "float32")
    return tirx.Let(a, x * x, tirx.Let(b, a + 1, a / b))


def pool(kind, **options):
    return lambda x: nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind, **options)


def resize(method):
    return lambda x: topi.image.resize2d(x, [0.0] * 4, (7, 4), method=method)


# A list is the shape of int32 data from 0 to 3, and a tuple that of floats.
QUICK = {
    "dense": (nn.dense, (3, 4), (5, 4), (5,)),
    "conv2d": (lambda x, w: nn.conv2d_nchw(x, w, 2, 1, 1), IMAGE, (2, 4, 3, 3)),
    "softmax": (nn.softmax, (3, 4)),
    "take": (lambda x, i: topi.take(x, i, 0, mode="clip"), (4, 2), [5]),
    "divisions": (each(divisions), [9], [9]),
    "product from 2": (lambda x: rows(x, reducer(lambda a, b: b * a, 2), 2), (2, 5)),
    "own max": (lambda x: rows(x, reducer(lambda a, b: tirx.Select(a < b, b, a), 0.5)), (6, 3)),
    "argmax": (lambda x: topi.argmax(topi.floor(x), 1), (4, 6)),
    "first winner": (lambda x: arg_reduction(x, lambda a, b: a >= b), (4, 6)),
    "last winner": (lambda x: arg_reduction(x, lambda a, b: a > b), (6, 6)),
    "adaptive pool": (lambda x: nn.adaptive_pool(x, (3, 2), "avg"), (1, 1, 5, 5)),
}
WIDE = {
    "intrinsics": (each(intrinsics), (7,)),
    "lets": (each(lets), (4,)),
    "batch_matmul": (nn.batch_matmul, (2, 3, 4), (2, 5, 4)),
    "conv1d ncw": (lambda x, w: nn.conv1d_ncw(x, w, 2, "SAME", 1), (2, 3, 8), (2, 3, 3)),
    "conv1d nwc": (lambda x, w: nn.conv1d_nwc(x, w, 1, 1, 2), (2, 8, 3), (3, 3, 2)),
    "conv2d nhwc": (lambda x, w: nn.conv2d_nhwc(x, w, 1, 1, 2), LAST, (3, 3, 4, 2)),
    "conv2d hwcn": (lambda x, w: nn.conv2d_hwcn(x, w, 1, 1, 1), (4, 4, 2, 2), (3, 3, 2, 2)),
    "groups": (lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 2), IMAGE, (4, 2, 3, 3)),
    "depthwise": (lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, 1, 1), IMAGE, (4, 2, 3, 3)),
    "transposed": (
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (1, 1)),
        IMAGE,
        (4, 2, 3, 3),
    ),
    "max pool": (pool("max"), IMAGE),
    "average pool": (pool("avg", ceil_mode=True, count_include_pad=False), IMAGE),
    "log_softmax": (nn.log_softmax, (3, 4)),
    "layer_norm": (lambda x, g, b: nn.layer_norm(x, g, b, [1]), (3, 4), (4,), (4,)),
    "group_norm": (lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2, 3]), IMAGE, (4,), (4,)),
    "instance_norm": (lambda x, g, b: nn.instance_norm(x, g, b, 1, [2, 3]), IMAGE, (4,), (4,)),
    "rms_norm": (lambda x, g: nn.rms_norm(x, g, [1]), (3, 4), (4,)),
    "batch_norm": (
        lambda x, g, b, m, v: nn.batch_norm(x, g, b, m, topi.exp(v), training=True),
        IMAGE,
        *[(4,)] * 4,
    ),
    "pad": (lambda x: nn.pad(x, (1, 0), (2, 1), 1.5), (3, 4)),
    "mirror_pad": (lambda x: nn.mirror_pad(x, (1, 2), (2, 1), "REFLECT"), (3, 4)),
    "dilate": (lambda x: nn.dilate(x, (2, 3)), (3, 4)),
    "gather": (lambda x, i: topi.gather(x, 1, i), (3, 4), [3, 2]),
    "take wrap": (lambda x, i: topi.take(x, i - 7, mode="wrap"), (3, 2), [5]),
    "concatenate": (lambda a, b: topi.concatenate([a, b, a], 1), (2, 3), (2, 1)),
    "strided_slice": (lambda x: topi.strided_slice(x, [3, 1], [0, 5], [-1, 2]), (4, 5)),
    "reshape": (lambda x: topi.reshape(topi.transpose(x), (2, 6)), (3, 4)),
    "einsum": (lambda a, b: topi.einsum("bij,jk->bki", a, b), (2, 3, 4), (4, 2)),
    "resize linear": (resize("linear"), (1, 1, 5, 5)),
    "resize cubic": (resize("cubic"), (1, 1, 5, 5)),
    "upsampling": (lambda x: nn.upsampling(x, 2, 2), IMAGE),
    "where": (lambda a, b: topi.where(topi.greater(a, b), a, b * b), (3, 4), (4,)),
    "clip": (lambda x: topi.clip(x, -0.5, 0.5), (3, 4)),
    "activations": (lambda x: [nn.relu(x), nn.leaky_relu(x, 0.1)], (3, 4)),
    "reductions": (lambda x: [topi.sum(x), topi.min(x, 0), topi.prod(x, 1, True)], (3, 4)),
    "argmin": (lambda x: topi.argmin(topi.floor(x), None, select_last_index=True), (4, 6)),
    "any and all": (lambda x: [f(topi.greater(x, 0.0), 1) for f in (topi.any, topi.all)], (8, 2)),
    "scalar": (lambda x, s: te.compute(x.shape, lambda i: x[i] * s()), (3,), ()),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in WIDE)])
def test_values_are_tvms_and_gradients_are_right(name):
    (build, *shapes), rng = (QUICK | WIDE)[name], np.random.default_rng(0)
    arrays = [
        rng.integers(0, 4, s, np.int32) if type(s) is list else rng.standard_normal(s, np.float32)
        for s in shapes
    ]
    inputs = [te.placeholder(x.shape, str(x.dtype), f"x{k}") for k, x in enumerate(arrays)]
    outputs = build(*inputs)
    outputs = [outputs] if isinstance(outputs, te.Tensor) else list(outputs)
    operator = eg.from_te(inputs, outputs)
    with eg.interpreted():
        for ours, theirs in zip(operator(*arrays), by_tvm(inputs, outputs, arrays), strict=True):
            assert (ours.shape, str(ours.dtype)) == (theirs.shape, str(theirs.dtype))
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-5)
        if floats := [y for y in outputs if "float" in str(y.dtype)]:
            assert eg.gradcheck(eg.from_te(inputs, floats), *map(eg.tensor, arrays), order=1)


@pytest.mark.parametrize(
    ("layer", "reference", "shapes"),
    [
        (nn.dense, lambda x, w: x @ w.T, [(32, 48), (64, 48)]),
        pytest.param(
            lambda x, w: nn.conv2d_nhwc(x, w, 1, 1, 1),
            lambda x, w: eg.nn.functional.conv2d(
                x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1
            ).permute(0, 2, 3, 1),
            [(2, 12, 12, 16), (3, 3, 16, 32)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_topi_gets_the_contraction_kernel_and_fuses(layer, reference, shapes):
    inputs, arrays = [te.placeholder(s) for s in shapes], [eg.randn(*s) for s in shapes]
    operator = eg.from_te(inputs, layer(*inputs))
    program = eg.jit(lambda x, w: eg.tanh(operator(x, w))).compile(*arrays)
    (product,) = [kernel for kernel in program.kernels if kernel.family == "contraction"]
    assert any(stage.origin.label == "tanh" for stage in product.stages)
    with eg.interpreted():
        expected = eg.tanh(reference(*arrays))
    np.testing.assert_allclose(program(*arrays).numpy(), expected.numpy(), atol=1e-4)


def test_conditions_of_reductions():
    """Against NumPy, since `te.create_prim_func` drops them."""
    x, a = te.placeholder((6, 6)), eg.randn(6, 6).numpy()
    below = [rows(x, f, 1, lambda i, k: k < i) for f in (te.sum, te.max)]
    winner, _ = arg_reduction(x, lambda a, b: a >= b, lambda i, k: k < i)
    with eg.interpreted():
        total, largest, place = eg.from_te(x, [*below, winner])(a)
    np.testing.assert_allclose(total, [a[i, 1:i].sum() for i in range(6)], atol=1e-6)
    assert largest.tolist() == [a[i, 1:i].max(initial=np.finfo("f").min) for i in range(6)]
    assert place.tolist() == [-1, *(np.floor(a[i, :i]).argmax() for i in range(1, 6))]


def test_symbolic_sizes_second_gradients_and_vmap():
    n, m = te.var("n"), te.var("m")
    x, w = te.placeholder((n, m), name="x"), te.placeholder((m + 1,), name="w")
    k = axis(0, m)
    total = te.compute((n,), lambda i: te.sum(te.tanh(x[i, k] * w[k + 1]), k))
    mean = eg.from_te([x, w], te.compute((n,), lambda i: total[i] / m.astype("float32")))
    with eg.interpreted():
        for size in (2, 3):
            a, b = eg.randn(4, 2, size), eg.randn(size + 1)
            mapped = eg.func.vmap(mean, (0, None))(a, b)
            np.testing.assert_allclose(mapped, eg.tanh(a * b[1:]).mean(-1), atol=1e-6)
        assert eg.gradcheck(mean, a[0], b, order=2)
        with pytest.raises(eg.ShapeError, match=r"w has shape \(m \+ 1\), which is \(4,\)"):
            mean(a[0], eg.ones(3))
        with pytest.raises(eg.ShapeError, match="x has shape"):
            mean(a, b)
        with pytest.raises(eg.DTypeError, match="w must be float32"):
            mean(a[0], b.double())
        with pytest.raises(eg.ArgumentError, match="takes 2 arrays"):
            mean(a[0])


def test_ties_share_a_maximums_gradient_and_relu_has_none_at_zero():
    x = te.placeholder((1, 3))
    own = rows(x, reducer(lambda a, b: te.if_then_else(a > b, a, b), -9))
    both, point = eg.from_te(x, [own, nn.relu(x)]), eg.tensor([[2.0, 0.0, 2.0]])
    with eg.interpreted():
        assert eg.grad(lambda x: both(x)[0].sum())(point).tolist() == [[0.5, 0, 0.5]]
        assert eg.grad(lambda x: both(x)[1].sum())(point).tolist() == [[1, 0, 1]]


def test_a_subscript_from_data_is_checked():
    x, i = te.placeholder((3,)), te.placeholder((1,), "int32")
    take = eg.from_te([x, i], te.compute((1,), lambda k: x[i[k]]))
    with eg.interpreted(), pytest.raises(IndexError):
        take(eg.ones(3), eg.tensor([3]))


def recurrence(x, w, lag=1):
    state, k = te.placeholder(x.shape, name="state"), axis(0, 3)
    mixed = te.compute(x.shape, lambda t, j: te.sum(state[t - lag, k] * w[k, j], k))
    update = te.compute(x.shape, lambda t, j: te.tanh(mixed[t, j] + x[t, j]))
    return te.scan(te.compute((1, 3), lambda _, j: x[0, j]), update, state, [x])


def test_scan():
    x, w = te.placeholder((te.var("steps"), 3)), te.placeholder((3, 3))
    operator, a, b = eg.from_te([x, w], recurrence(x, w)), eg.randn(4, 3), eg.randn(3, 3)
    expected = a.numpy().copy()
    for t in range(1, 4):
        expected[t] = np.tanh(expected[t - 1] @ b.numpy() + expected[t])
    with eg.interpreted():
        np.testing.assert_allclose(operator(a, b), expected, atol=1e-6)
        assert operator(a[:1], b).tolist() == a[:1].tolist()
        assert eg.gradcheck(operator, a, b, order=1)


def elements(f):
    return lambda x: te.compute(x.shape, lambda i, j: f(x[i, j]))


def ragged_sum(x):
    def row(i):
        k = axis(0, x[i, 0].astype("int32"))
        return te.sum(x[i, k], k)

    return te.compute((3,), row)


REFUSED = {
    "a te.extern": lambda x: te.extern(x.shape, [x], lambda a, b: tirx.call_packed("f", *a, *b)),
    "intrinsic popcount": elements(lambda e: tirx.popcount(e.astype("int32"))),
    "function cbrtf": elements(lambda e: tirx.call_pure_extern("float32", "cbrtf", e)),
    "vector type float32x4": elements(lambda e: e.astype("float32x4")),
    "type uint32": elements(lambda e: e.astype("uint32")),
    "variable scale": elements(lambda e: e * te.var("scale", "float32")),
    "placeholder other": lambda x: x + te.placeholder((3,), name="other"),
    "the reducer": lambda x: rows(x, reducer(lambda a, b: a + b + a * b, 0)),
    "reads state at step t - 2": lambda x: recurrence(x, x, lag=2),
    "axis k, whose extent": ragged_sum,
    "tensors of tvm.te": lambda x: eg.ones(3),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_their_cause(message):
    x = te.placeholder((3, 3))
    outputs = REFUSED[message](x)
    with pytest.raises(eg.ArgumentError, match=message):
        eg.from_te(x, outputs)
