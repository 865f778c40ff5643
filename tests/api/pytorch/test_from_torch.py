import copy
import math
import os

import pytest
import torch
import transformers
from support import assert_close, assert_same, run_python
from tiers import mostly_slow
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves
from torch_modules import MODULES, Apply

import eingrad as eg

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


def inputs_of(*specs):
    return [torch.randn(x) if isinstance(x, tuple) else x for x in specs]


def check(ours, theirs, *args, **kwargs):
    """Nested results to 1e-3, and the gradients for float inputs and for parameters, by name."""
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    expected, structure = tree_flatten(theirs(*args, **kwargs))
    smooth = [k for k, y in enumerate(expected) if y.requires_grad]
    cotangents = [torch.randn_like(expected[k]) for k in smooth]
    parameters = dict(theirs.named_parameters())
    assert list(ours.state_dict()) == list(theirs.state_dict())

    @eg.jit
    def both(args, kwargs, cotangents):
        results, own_structure = tree_flatten(ours(*args, **kwargs))
        assert own_structure == structure
        own = ours.state_dict(keep_vars=True)
        targets = [*(x for x in args if x.is_floating_point()), *(own[name] for name in parameters)]
        return results + eg.gradients([results[k] for k in smooth], targets, cotangents)

    targets = [*(x for x in args if x.requires_grad), *parameters.values()]
    slopes = torch.autograd.grad(
        [expected[k] for k in smooth], targets, cotangents, materialize_grads=True
    )
    found = both(args, kwargs, cotangents)
    for actual, wanted in zip(found, expected, strict=False):
        torch.testing.assert_close(torch.from_dlpack(actual), wanted.detach(), rtol=0, atol=1e-3)
    for actual, wanted in zip(found[len(expected) :], slopes, strict=True):
        atol = 1e-3 * max(wanted.abs().max().item(), 1)
        torch.testing.assert_close(torch.from_dlpack(actual), wanted, rtol=0, atol=atol)


def made(name):
    make, *specs = MODULES[name]
    module = make().eval()
    for x in (*module.parameters(), *module.buffers()):
        if x.is_floating_point() and x.ndim == 1:  # or norms would hold only zeros and ones
            x.data.uniform_(0.1, 0.5)
    return module, inputs_of(*specs)


@pytest.mark.parametrize("name", mostly_slow(MODULES, 2))
def test_modules(name):
    module, inputs = made(name)
    check(eg.from_torch(module, inputs), module, *inputs)


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("conv2d", "split", "batch norm") else pytest.param(n, marks=pytest.mark.slow)
        for n in MODULES
    ],
)
def test_saved_torchscript_traces(name, tmp_path):
    module, inputs = made(name)
    torch.jit.trace(module, inputs, strict=False, check_trace=False).save(tmp_path / "traced.pt")
    ours = eg.from_torch(tmp_path / "traced.pt", inputs)
    assert ours.state_dict().keys() == module.state_dict().keys()
    for actual, expected in zip(
        tree_leaves(ours(*inputs)), tree_leaves(module(*inputs)), strict=True
    ):
        torch.testing.assert_close(torch.from_dlpack(actual), expected.detach(), rtol=0, atol=1e-3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = (
            nn.Embedding(9, 4),
            nn.BatchNorm1d(4),
            nn.Linear(4, 9, False),
        )
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(4), persistent=False)

    def forward(self, ids, shift):
        hidden = self.norm(self.embed(ids) + self.offset + shift)
        return {
            "logits": self.head(hidden),
            "more": (hidden.view(ids.shape[0], 2, 2), [hidden.sum()]),
        }


@pytest.mark.parametrize("form", ["module", "pt2", "trace"])
def test_names_ties_nesting_and_other_shapes(form, tmp_path):
    module, example = Tied().eval(), (torch.tensor([1, 2, 3]), torch.randn(4))
    source = module if form == "module" else tmp_path / "saved.pt2"
    if form == "pt2":
        torch.export.save(
            torch.export.export(module, example, dynamic_shapes=({0: torch.export.Dim("n")}, None)),
            source,
        )
    elif form == "trace":
        module.forward = lambda ids, shift: Tied.forward(module, ids, shift)["logits"]
        torch.jit.trace(module, example).save(source)
    ours = eg.from_torch(source, example)
    assert ours.head.weight is ours.embed.weight and len(list(ours.parameters())) == 3
    for count in (3, 7):
        ids, shift = torch.arange(count), torch.randn(4)
        expected = module(ids, shift)
        for found in (ours(ids, shift=shift), ours(shift=shift.numpy(), ids=ids)):
            assert tree_flatten(found)[1] == tree_flatten(expected)[1]
            for actual, wanted in zip(tree_leaves(found), tree_leaves(expected), strict=True):
                assert_close(actual, wanted)


def test_it_trains_as_the_original_does_and_follows_eval():
    module, ids, shift = Tied(), torch.arange(8), torch.zeros(4)
    module.norm.bias.requires_grad_(False)
    ours = copy.deepcopy(eg.from_torch(module, (ids, shift)))
    opt, their_opt = eg.optim.SGD(ours.parameters(), 0.5), torch.optim.SGD(module.parameters(), 0.5)

    @eg.jit
    def step(ids, shift):
        opt.step(
            eg.gradients(
                eg.nn.functional.cross_entropy(ours(ids, shift)["logits"], ids), opt.params
            )
        )

    for _ in range(3):
        step(ids, shift)
        their_opt.zero_grad()
        nn.functional.cross_entropy(module(ids, shift)["logits"], ids).backward()
        their_opt.step()
    for name, expected in module.state_dict().items():
        assert_close(ours.state_dict()[name], expected)
    found = ours.eval()(ids, shift)["logits"]
    assert module.training
    assert_close(found, module.eval()(ids, shift)["logits"])
    assert eg.profile(step, ids, shift).kernels


def test_edits_after_the_import_are_refused_or_left_out():
    module = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    ours = eg.from_torch(module, torch.ones(1, 2))
    with pytest.raises(eg.ArgumentError, match="no effect on an imported graph"):
        ours.add_module("0", eg.nn.Linear(2, 5))
    getattr(ours, "0").bias = eg.nn.Parameter(eg.full((2,), -9.0))
    module[1] = nn.Sigmoid()
    assert ours(eg.ones(3, 2)).sum().item() == 0


def test_gradients_stop_where_pytorch_stops_them():
    def stopped(x):
        with torch.no_grad():
            scale, shift = x.abs().amax(), x.exp()
        return x * x.detach().sin() / scale + shift

    check(eg.from_torch(Apply(stopped), torch.ones(5)), Apply(stopped), torch.randn(5))


def test_writes_through_detached_tensors_are_kept_or_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total.detach().add_(1)
            with torch.no_grad():
                self.total.add_(x)
            return x * self.total

    ours = eg.from_torch(Counting(), torch.ones(2))
    assert [ours(eg.ones(2)).tolist() for _ in range(2)] == [[2, 2], [4, 4]]

    def clamped(x):
        y = 2 * x
        with torch.no_grad():
            y.clamp_(max=1)
        return y

    def cleared(x):
        y = 2 * x
        y.detach()[:1].zero_()
        return y

    for f in (clamped, cleared):
        with pytest.raises(eg.ArgumentError, match="in place"):
            eg.from_torch(Apply(f), torch.ones(2))


def more_operators(x):
    positive, ids = x.abs() + 0.1, torch.tensor([2, 0, 2])
    written = x.clone()
    written[1:, ::2], written[0] = x[:2, 1::2], 3
    return (
        *(
            f(x / 9)
            for f in (
                torch.tan,
                torch.atan,
                torch.sinh,
                torch.cosh,
                torch.asin,
                torch.acos,
                torch.selu,
            )
        ),
        *torch.var_mean(x, 1),
        *torch.var_mean(x, unbiased=False),
        *torch.var_mean(x, dim=0, unbiased=False, keepdim=True),
        *torch.native_layer_norm(x, (4,), None, None, 1e-5),
        *x.sort(1, True),
        *x.topk(2),
        torch.arange(1, 70).log2().floor(),
        positive.log10(),
        x.fmod(0.7),
        x.round(decimals=1),
        x.unfold(1, 2, 1),
        torch.vmap(torch.dot)(x, x),
        x.diagonal(1),
        x.as_strided((2, 2), (1, 3), 1),
        x.index_put((ids,), x, True),
        x.index_add(0, ids, x),
        x.gather(0, ids[None]),
        torch.einsum("ij,kj->ik", x, x),
        (x > 0).any(1),
        x.T.contiguous().flatten().cumsum(0),
        nn.functional.group_norm(x[None], 3),
        nn.functional.rms_norm(x, (4,)),
        nn.functional.cross_entropy(x, ids),
        nn.functional.interpolate(x[None], scale_factor=1.7, mode="linear"),
        written,
    )


def test_more_operators():
    check(
        eg.from_torch(Apply(more_operators), torch.ones(3, 4)),
        Apply(more_operators),
        torch.randn(3, 4),
    )


def test_dropout_draws_anew_and_inputs_can_be_written():
    dropout, x = eg.from_torch(nn.Dropout(), torch.ones(1)), eg.ones(1000)
    assert 400 < (dropout(x) != dropout(x)).sum().item() < 600
    assert_same(dropout.eval()(x), x.numpy())
    eg.from_torch(Apply(lambda x: x.mul_(3) + 1), torch.ones(1))(x)
    assert x.sum().item() == 3000


def test_all_missing_operators_are_listed_and_can_be_supplied():
    module, x = Apply(lambda x: x.i0() + x.nextafter(x) + x.igamma(x)), torch.rand(3) + 2
    with pytest.raises(eg.ArgumentError, match=r"aten\.i0, aten\.igamma, aten\.nextafter"):
        eg.from_torch(module, x)
    module = Apply(lambda x: x.i0() + torch.special.spherical_bessel_j0(x.detach()))
    operators = {
        "aten.i0": lambda x: sum((x / 2) ** (2 * k) / math.factorial(k) ** 2 for k in range(12)),
        torch.ops.aten.special_spherical_bessel_j0.default: lambda x: x.sin() / x,
    }
    check(eg.from_torch(module, x, operators=operators), module, x)


def test_bad_files_and_inputs_are_refused(tmp_path):
    (tmp_path / "text").write_text("hello")
    for name, cause in (("absent", "cannot read"), ("text", "neither")):
        with pytest.raises(eg.FileError, match=cause):
            eg.from_torch(tmp_path / name)
    fixed = eg.from_torch(torch.export.export(nn.Linear(2, 2), (torch.ones(3, 2),)))
    with pytest.raises(eg.ShapeError, match="dynamic_shapes"):
        fixed(torch.ones(4, 2))
    with pytest.raises(eg.DTypeError, match="float32"):
        fixed(torch.ones(3, 2).double())
    with pytest.raises(eg.ArgumentError, match="takes input"):
        fixed(x=torch.ones(3, 2))
    with pytest.raises(eg.ArgumentError, match="cannot export"):
        eg.from_torch(Apply(lambda x: x if x.sum() > 0 else -x), torch.ones(2))


def test_a_saved_program_matches_dicts_by_key():
    class Difference(nn.Module):
        def forward(self, pair):
            return pair["a"] - pair["b"]

    ours = eg.from_torch(
        torch.export.export(Difference(), ({"a": torch.ones(1), "b": torch.ones(1)},))
    )
    assert ours({"b": eg.ones(1), "a": eg.zeros(1)}).item() == -1


def check_distilbert(model):
    ids = torch.randint(model.config.vocab_size, (2, 9))
    ours = eg.from_torch(
        model, {"input_ids": ids[:1, :4], "attention_mask": torch.ones(1, 4, dtype=torch.int64)}
    )
    check(
        ours,
        model,
        input_ids=ids,
        attention_mask=(torch.arange(9) < torch.tensor([[9], [5]])).long(),
    )


def check_resnet(model):
    check(eg.from_torch(model, torch.ones(1, 3, 32, 32)), model, torch.randn(2, 3, 64, 64))


@pytest.mark.bulk
def test_a_small_distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=24
    )
    check_distilbert(transformers.DistilBertModel(config).eval())


@pytest.mark.bulk
@pytest.mark.parametrize("width", [2, pytest.param(64, marks=pytest.mark.slow)])
def test_a_resnet_18(width):
    sizes = {"embedding_size": width, "hidden_sizes": [width << k for k in range(4)]}
    depths = [2 if width == 64 else 1] * 4
    check_resnet(
        transformers.ResNetForImageClassification(
            transformers.ResNetConfig(layer_type="basic", depths=depths, **sizes)
        ).eval()
    )


@pytest.mark.slow
@pytest.mark.download
def test_distilbert():
    check_distilbert(transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased"))


def test_the_core_needs_no_pytorch():
    code = (
        "import sys; sys.modules.update(torch=None, tokenizers=None); import eingrad as eg\n"
        "print(eg.ones(2).sum().item())\n"
        "try: eg.to_torch(eg.relu)\n"
        "except ImportError as error: print(error.message)"
    )
    assert run_python("-c", code, env=os.environ).startswith(
        '2.0\nthis needs torch, which cannot be imported; run pip install ".[torch]"'
    )
