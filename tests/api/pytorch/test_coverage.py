"""What the table of ATen's operators does that PyTorch's own samples cannot show."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.fx import Graph
from torch.nn import functional as F
from torch_modules import Apply

import eingrad as eg
from eingrad.pytorch.evaluating import Evaluation, Library

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)


@pytest.fixture(autouse=True)
def seeded_and_interpreted():
    torch.manual_seed(0)
    eg.manual_seed(0)
    with eg.interpreted():
        yield


class Calling(nn.Module):
    def __init__(self, f, **buffers):
        super().__init__()
        self.f = f
        for name, x in buffers.items():
            self.register_buffer(name, x)

    def forward(self, *xs):
        return self.f(*xs, **dict(self.named_buffers()))


def assert_close(actual, wanted):
    torch.testing.assert_close(torch.from_dlpack(actual), wanted.detach(), rtol=1e-4, atol=1e-4)


def check(module, *xs):
    """Its results, and their gradients for all of its inputs."""
    module = module if isinstance(module, nn.Module) else Calling(module)
    ours, xs = eg.from_torch(module, xs), [x.clone().requires_grad_() for x in xs]
    ys = module(*xs)
    smooth = [k for k, y in enumerate(ys) if y.requires_grad]
    dys = [torch.randn_like(ys[k]) for k in smooth]
    slopes = torch.autograd.grad([ys[k] for k in smooth], xs, dys)

    @eg.jit
    def both(xs, dys):
        ys = ours(*xs)
        return [*ys, *eg.gradients([ys[k] for k in smooth], xs, dys)]

    for actual, wanted in zip(both(xs, dys), [*ys, *slopes], strict=True):
        assert_close(actual, wanted)
    return ours


def node_for(operator, *args, **kwargs):
    """One call as it is, with nothing decomposed or made functional, and our copies of its tensors."""
    graph, values = Graph(), {}

    def placeholder(x):
        if not isinstance(x, torch.Tensor):
            return x
        node = graph.placeholder("x")
        node.meta["val"], values[node] = x.clone(), eg.tensor(x.contiguous())
        return node

    node = graph.call_function(operator, *torch.fx.node.map_aggregate((args, kwargs), placeholder))
    examples = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    node.meta["val"] = operator(*examples[0], **examples[1])
    return node, values


def evaluated(operator, *args, **kwargs):
    """Pairs of ours and PyTorch's: the result, and then each tensor argument as the call left it."""
    node, values = node_for(operator, *args, **kwargs)
    library = Library({})
    assert library.function(operator) and not library.lacking([node])
    Evaluation(library, values).compute([node])
    return [(values[x], x.meta["val"]) for x in (node, *node.all_input_nodes)]


# Random operators

DRAWS = {  # with the mean and the deviation
    "bernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
    "bernoulli.p": (lambda x: torch.bernoulli(x, 0.2), 0.2, 0.4),
    "bernoulli_.float": (lambda x: torch.empty_like(x).bernoulli_(0.8), 0.8, 0.4),
    "bernoulli_.Tensor": (lambda x: torch.empty_like(x).bernoulli_(x / 2), 0.5, 0.5),
    "uniform_": (lambda x: x.clone().uniform_(2, 5), 3.5, 0.75**0.5),
    "normal_": (lambda x: x.clone().normal_(2, 3), 2, 3),
    "normal": (lambda x: torch.normal(x, 2 * x), 1, 2),
    "normal of a size": (lambda x: torch.normal(-1, 0.5, x.shape), -1, 0.5),
    "exponential_": (lambda x: x.clone().exponential_(4), 0.25, 0.25),
    "geometric_": (lambda x: x.clone().geometric_(0.5), 2, 2**0.5),
    "log_normal_": (lambda x: x.clone().log_normal_(1, 0.5).log(), 1, 0.5),
    "cauchy_": (lambda x: ((x.clone().cauchy_(3, 2) - 3) / 2).atan(), 0, math.pi / 12**0.5),
    "randint": (lambda x: torch.randint(3, 5, x.shape), 3.5, 0.5),
    "randint_like": (lambda x: torch.randint_like(x, 2), 0.5, 0.5),
    "random_": (lambda x: x.clone().random_(2), 0.5, 0.5),
    "random_ of a dtype": (lambda x: x.byte().random_(), 127.5, 73.9),
    "rand": (lambda x: torch.rand(x.shape, generator=None), 0.5, 12**-0.5),
}


def test_draws_have_their_distributions_and_no_gradient():
    x = torch.ones(20_000)
    ours = eg.from_torch(Apply(lambda x: [f(x).float() for f, _, _ in DRAWS.values()]), x)
    draws, slope = eg.jit(lambda x: (ys := ours(x), *eg.gradients(sum(ys).sum(), [x])))(x)
    for (name, (_, mean, deviation)), found in zip(DRAWS.items(), draws, strict=True):
        moments = found.numpy().mean(), found.numpy().std()
        assert moments == pytest.approx((mean, deviation), abs=0.05 * deviation), name
    assert not slope.numpy().any()


def drop_path(x):
    return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.7).div_(0.7)


@pytest.mark.parametrize(
    ("module", "operator", "shared_axes"),
    [
        (nn.Dropout2d(0.3), aten.feature_dropout, (2, 3)),
        (nn.AlphaDropout(0.3), aten.alpha_dropout, ()),
        (nn.FeatureAlphaDropout(0.3), aten.feature_alpha_dropout, (2, 3)),
        (Apply(drop_path), None, (1, 2, 3)),
    ],
)
def test_dropouts_have_pytorchs_two_outcomes(module, operator, shared_axes):
    x = torch.full((500, 3, 2, 2), 2.0, requires_grad=True)
    wanted = module(x)
    (slope,) = torch.autograd.grad(wanted.sum(), x)
    ours = eg.from_torch(module, x)
    y, dx = map(np.asarray, eg.jit(lambda x: (y := ours(x), *eg.gradients(y.sum(), [x])))(x))
    assert dx == pytest.approx(np.where(y > 1, slope.max().item(), 0))
    direct = [evaluated(operator.default, x.detach(), 0.3, True)[0][0].numpy()] if operator else []
    for found in (y, *direct):
        assert np.unique(found) == pytest.approx(wanted.detach().unique().numpy(), abs=1e-5)
        assert (found > 1).mean() == pytest.approx(0.7, abs=0.08)
        assert (found == found.max(shared_axes, keepdims=True)).all()


# Updates, and masks


def test_scatters_and_histograms():
    index = torch.tensor([[0, 2, 0, 1], [0, 2, 1, 1]])

    def f(x, source):
        return (
            *(
                x.scatter_reduce(0, index, source, kind, include_self=is_kept)
                for kind, is_kept in (("sum", True), ("mean", False), ("amax", False))
            ),
            x.masked_scatter(x > 0.5, source),
            torch.histc(x.detach(), 4, -1, 1),
            x.detach().scatter(0, index, 2.0, reduce="multiply"),
        )

    check(f, torch.randn(3, 4), torch.randn(2, 4))


def test_masks_that_are_known():
    rows = torch.tensor([True, False, True])

    def f(x, columns):
        above, y = torch.ones(3, 4).triu(1).bool(), x.clone()
        y[above] = x[above].flip(0) * 2
        y[rows, torch.tensor([0, 3])] = x[1, :2]
        y[:, columns] += 1
        return y, x[rows], x[:, ~columns].softmax(-1), x.masked_select(columns), above.nonzero()

    x = torch.randn(3, 4)
    ours = check(Calling(f, columns=torch.tensor([False, True, True, False])), x)
    ours(x)
    ours.columns.assign(eg.tensor([True, True, False, False]))
    with pytest.raises(eg.ArgumentError, match="has changed"):
        ours(x)


def test_masks_from_data_can_assign_but_not_select():
    def f(x, values):
        y, z = x.clone(), x.clone()
        y[x[:, 0] > 0] = values
        z[:, x[0] > 0] = x[:, :1]
        return y, z, x.index_put((x[:, 1] > 0,), values[0], accumulate=True)

    x, values = torch.tensor([[1.0, -2], [-3, 4], [5, 6]]), torch.randn(2, 2)
    ours = check(f, x, values)
    with pytest.raises(eg.ArgumentError, match="as many places"):
        ours(x.abs(), values)
    with pytest.raises(eg.ArgumentError, match=r"aten\.index with a shape that depends on data"):
        eg.from_torch(Apply(lambda x: x[x > 0].sum()), x)


# Grouped products


@pytest.mark.parametrize(
    "shapes",
    [((16, 8), (3, 8, 4)), ((3, 4, 8), (8, 16)), ((4, 16), (16, 8)), ((3, 4, 8), (3, 8, 4))],
)
def test_grouped_products(shapes):
    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
    ends = torch.tensor([4, 4, 16], dtype=torch.int32) if a.ndim + b.ndim < 6 else None
    y = aten._grouped_mm(a, b, ends)
    dy, product = torch.randn_like(y), Library({}).function(aten._grouped_mm.default)

    @eg.jit
    def both(a, b, ends, dy):
        return (y := product(a, b, ends)), *eg.gradients(y, [a, b], dy)

    wanted = y, *torch.autograd.grad(y, [a, b], dy)
    for pair in zip(both(a, b, ends, dy), wanted, strict=True):
        assert_close(*pair)


def test_a_grouped_product_is_routed_and_leaves_rows_past_the_last_group_out():
    product = Library({}).function(aten._grouped_mm.default)
    x, w, ends = eg.ones(256, 64), eg.ones(4, 64, 128), eg.tensor([50, 100, 100, 200])
    assert "rout" in str(eg.explain(product, x, w, ends).rewrites).lower()
    assert product(x, w, ends)[198:202, 0].tolist() == [64, 64, 0, 0]
    with pytest.raises(eg.ArgumentError, match="no bias"):
        product(x, w, ends, eg.ones(4, 128))


@pytest.mark.bulk
@pytest.mark.parametrize("kind", ["Mixtral", pytest.param("Qwen3Moe", marks=pytest.mark.slow)])
def test_a_mixture_of_experts_trains_as_the_original_does(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "head_dim": 8}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=20,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.3,
        use_cache=False,
        **sizes,
    )
    model, ids = getattr(transformers, f"{kind}ForCausalLM")(config), torch.randint(20, (2, 7))
    ours = eg.from_torch(model, {"input_ids": ids, "labels": ids})
    opt, theirs = eg.optim.SGD(ours.parameters(), 0.1), torch.optim.SGD(model.parameters(), 0.1)
    step = eg.jit(lambda x: opt.step(eg.gradients(ours(input_ids=x, labels=x).loss, opt.params)))
    for _ in range(2):
        step(ids)
        theirs.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        theirs.step()
    for name, wanted in model.state_dict().items():
        assert_close(ours.state_dict()[name], wanted)


# Complex numbers


def test_rotary_embeddings_with_a_complex_buffer_and_constant():
    turns = torch.polar(torch.ones(8, 2), torch.randn(8, 2))

    def rotated(x, freqs_cis):
        z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        z = z * freqs_cis[: x.shape[1]].view(1, -1, 1, 2) * turns.conj()[0]
        return (torch.view_as_real(z).flatten(3).type_as(x),)

    module = Calling(rotated, freqs_cis=turns.flip(0))
    ours = check(module, torch.randn(2, 5, 3, 4))
    assert_close(ours.freqs_cis, torch.view_as_real(module.freqs_cis))
    longer = torch.randn(2, 7, 3, 4)
    assert_close(ours(longer)[0], module(longer)[0])


def test_complex_arithmetic_casts_and_shapes():
    def f(a, b):
        z, w = torch.complex(a, b), torch.polar(a.abs(), b)
        results = (
            z * w.conj() - a * z + (1 - 2j) * b,
            torch.add(a, z, alpha=2j) - 3,
            torch.sub(z, b.double(), alpha=2),
            b - w.to(torch.complex128)[0, 0],
            (1j * a).exp() + a.to(torch.complex64) * -z.detach(),
            z.view(3, 2).transpose(0, -1).reshape(-1)[1::2].clone(),
            z.unsqueeze(-1).expand(2, 3, 4).permute(-1, 0, 1).select(-1, 2),
            torch.cat([z[:, torch.tensor([2, 0])], a, w.split(2, -1)[1]], -1),
            torch.stack([z, w], -1)[..., 1:],
        )
        reals = z.real * w.imag, a[0].expand_as(z), w.double(), z.bool()
        return *map(torch.view_as_real, results), *reals

    check(f, torch.randn(2, 3), torch.randn(2, 3))


class Conjugate(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, z: z.conj().clone())


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            lambda z: (z @ z).real + z.abs(),
            r"aten\.abs on complex numbers, aten\.matmul on complex",
        ),
        (lambda z: z, "view_as_real"),
        (lambda z: Conjugate.apply(z).real, "Conjugate takes or returns a complex"),
    ],
)
def test_other_uses_of_complex_numbers_are_refused(f, message):
    with pytest.raises(eg.ArgumentError, match=message):
        eg.from_torch(Apply(lambda x: f(torch.view_as_complex(x))), torch.ones(2, 2, 2))


# Operators as a model calls them, before PyTorch has decomposed them or removed their writes


def whole_calls():
    x, image, ids = torch.randn(2, 6), torch.randn(4, 3, 2), torch.tensor([2, 0])
    cpu, per_channel = torch.device("cpu"), [torch.rand(3) + 0.5 for _ in range(4)]
    return [
        *((aten.reshape.default, y, [3, 4]) for y in (x, x.T)),
        *((aten.flatten.using_ints, y) for y in (image, image.mT, x[0, 0])),
        *((aten.contiguous.default, y) for y in (x, x.T)),
        (aten.reshape_as.default, x, x.T),
        (aten.view_as.default, x, x.T),
        (aten.expand_as.default, x[0], x),
        (aten.unflatten.int, x, -1, [2, -1]),
        (aten.narrow.default, x, 1, -3, 2),
        (aten.movedim.intlist, image, [0], [-1]),
        (aten.swapaxes.default, image, 0, 2),
        (aten.to.dtype, x, torch.float32, True),
        (aten.to.dtype, x, torch.float32, False, True),
        (aten.to.device, x, cpu, torch.float64),
        (aten.to.device, x, cpu, torch.float32, False, True),
        (aten.to.other, x, ids),
        (aten.to.dtype_layout, x),
        *((aten.type_as.default, x, y) for y in (x, ids)),
        (aten._to_copy.default, x),
        (aten.view_copy.default, x, [12]),
        (aten.dropout.default, x, 0.5, False),
        (aten.batch_norm.default, image, *per_channel, True, 0.1, 1e-5, True),
        (aten.batch_norm.default, image, *per_channel, False, 0.1, 1e-5, True),
        (aten.instance_norm.default, image, *per_channel, True, 0.1, 1e-5, True),
        (aten.native_batch_norm.default, image, *per_channel, True, 0.1, 1e-5),
        (aten._native_batch_norm_legit.default, image, *per_channel, True, 0.1, 1e-5),
        (getattr(aten.random, "from"), x, -2, -1),
        (aten.rsub.Scalar, x, 2, 3),
        (aten.__xor__.Scalar, ids, 3),
        (aten.new_full.default, ids, [], 7),
        (aten.mse_loss.default, x, x[0], 2),
        (aten.nll_loss_nd.default, x, ids, x[0].abs(), 1, 0),
        (aten.one_hot.default, ids, 4),
        (aten.ctc_loss.Tensor, image.log_softmax(-1), *[ids.new_ones(3)] * 3),
        *(
            (aten._weight_norm.default, image, *rest)
            for rest in ((image[:, :1, :1], 0), (x[0, 0], -1))
        ),
        (aten._weight_norm.default, x[0], x[1], 0),
    ]


def test_whole_operators_give_and_write_and_share_what_pytorchs_do():
    for call in whole_calls():
        (ours, theirs), *arguments = evaluated(*call)
        if isinstance(theirs, tuple):
            ours, theirs = ours[0], theirs[0]
        assert_close(ours, theirs)
        for own, given in arguments:
            assert_close(own, given)
            is_view = theirs.untyped_storage() is given.untyped_storage()
            assert (ours.backing is own.backing) == is_view, call[0]


def test_uses_that_we_cannot_follow_are_lacking():
    x, ids = torch.ones(2), torch.tensor([1, 2])
    nodes = [
        node_for(aten.add.out, x, x, out=x)[0],
        node_for(aten.bernoulli.default, x, generator=torch.Generator())[0],
        node_for(aten.one_hot.default, ids)[0],
        node_for(aten.repeat_interleave.self_Tensor, x, ids)[0],
        node_for(aten.repeat_interleave.self_Tensor, x, ids, output_size=3)[0],
    ]
    assert [len(Library({}).lacking([node])) for node in nodes] == [1, 1, 1, 1, 0]


def test_matrices_that_cannot_be_factored():
    a = torch.tensor([[[1.0, 2], [2, 4]], [[2, 1], [1, 2]], [[0, 0], [0, 1]]])
    check(lambda a: (a.det(), *torch.linalg.lu_factor_ex(a.detach())), a)
    for f in (torch.linalg.inv_ex, torch.linalg.cholesky_ex, torch.linalg.lu_factor):
        with pytest.raises(eg.ArgumentError, match=r"singular|positive definite|cannot factor"):
            eg.from_torch(Apply(lambda a, f=f: f(a)[1]))(a)


def test_antialiasing():
    def f(x):
        return [
            F.interpolate(x, mode="bicubic", antialias=True, **options)
            for options in ({"size": (4, 13), "align_corners": True}, {"scale_factor": 0.45})
        ]

    check(f, torch.randn(1, 2, 11, 9))
