"""Each module takes PyTorch's state, and gives its outputs, its gradients and its new state."""

import numpy as np
import pytest
import torch
from support import assert_close

import eingrad as eg
from eingrad import nn
from eingrad.tracing.trees import leaves_of, map_leaves

IMAGE, SEQUENCE, SOURCE = (3, 4, 7, 8), (5, 3, 8), (6, 3, 8)
PADDING = np.arange(6) >= np.array([[6], [2], [4]])
FUTURE = ~np.tri(5, 6, dtype=bool)
SMALL = {"dim_feedforward": 12, "dropout": 0.0}

# A tuple of ints stands for a standard normal array; a final dict holds keyword arguments.
LAYERS = {
    "linear": (lambda nn: nn.Sequential(nn.Linear(10, 100), nn.Linear(100, 1)), (1, 10)),
    "activations": (
        lambda nn: nn.Sequential(
            nn.GELU("tanh"), nn.PReLU(4), nn.ELU(0.5), nn.Softplus(2), nn.LogSoftmax(1), nn.GLU()
        ),
        IMAGE,
    ),
    "in place": (
        lambda nn: nn.Sequential(
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(224, 9),
            nn.LeakyReLU(0.2, True),
            nn.Linear(9, 9),
            nn.ReLU(True),
        ),
        IMAGE,
    ),
    "convolutions": (
        lambda nn: nn.Sequential(
            nn.Conv2d(4, 6, 3, 1, (1, 2), groups=2, padding_mode="reflect"),
            nn.ConvTranspose2d(6, 2, (3, 2), 2, 1, 1),
        ),
        IMAGE,
    ),
    "pools": (
        lambda nn: nn.Sequential(
            nn.MaxPool2d(2, 2, 0, 1, False, True),
            nn.Upsample(scale_factor=2),
            nn.PixelShuffle(2),
            nn.AvgPool2d(3),
            nn.AdaptiveAvgPool2d(2),
        ),
        IMAGE,
    ),
    "pads": (
        lambda nn: nn.Sequential(
            nn.ConstantPad2d((3, 0, 2, 1), 3.5), nn.ReflectionPad2d((1, 1, 2, 0)), nn.ZeroPad2d(1)
        ),
        IMAGE,
    ),
    "norms": (
        lambda nn: nn.Sequential(
            nn.LayerNorm((7, 8)),
            nn.Tanh(),
            nn.RMSNorm(8),
            nn.GroupNorm(2, 4),
            nn.LocalResponseNorm(5),
        ),
        IMAGE,
    ),
    "batch norm": (lambda nn: nn.BatchNorm2d(4), IMAGE),
    "batch norm, averaged": (lambda nn: nn.BatchNorm1d(4, momentum=None, affine=False), (9, 4)),
    "batch norm, untracked": (lambda nn: nn.BatchNorm2d(4, track_running_stats=False), IMAGE),
    **{
        f"instance norm, {affine}, {tracked}": (
            lambda nn, a=affine, t=tracked: nn.InstanceNorm2d(3, affine=a, track_running_stats=t),
            (3 + 2 * affine + tracked, 3, 7, 7),
        )
        for affine in (False, True)
        for tracked in (False, True)
    },
    "embedding bag": (
        lambda nn: nn.EmbeddingBag(5, 4, mode="sum"),
        np.array([1, 0, 3, 1, 4]),
        np.zeros(5, int),
    ),
    "loss": (
        lambda nn: nn.CrossEntropyLoss(torch.arange(1.0, 5), label_smoothing=0.1),
        (3, 4),
        np.array([3, -100, 0]),
    ),
    "rnn": (lambda nn: nn.RNN(28, 128, 2, bidirectional=True, batch_first=True), (1, 28, 28)),
    "rnn, relu": (lambda nn: nn.RNN(28, 128, 2, "relu", batch_first=True), (1, 28, 28)),
    "gru": (lambda nn: nn.GRU(28, 128, 2, batch_first=True), (1, 28, 28), (2, 1, 128)),
    "gru, unbatched": (lambda nn: nn.GRU(8, 5, bias=False, bidirectional=True), (5, 8)),
    "lstm": (
        lambda nn: nn.LSTM(28, 128, 2, batch_first=True),
        (1, 28, 28),
        [(2, 1, 128), (2, 1, 128)],
    ),
    "lstm cell": (lambda nn: nn.LSTMCell(8, 5), (3, 8)),
    "attention": (
        lambda nn: nn.MultiheadAttention(8, 2),
        SEQUENCE,
        SOURCE,
        SOURCE,
        {"key_padding_mask": PADDING, "attn_mask": FUTURE},
    ),
    "attention, other widths": (
        lambda nn: nn.MultiheadAttention(8, 2, bias=False, kdim=3, vdim=5, batch_first=True),
        (3, 5, 8),
        (3, 6, 3),
        (3, 6, 5),
        {"attn_mask": (6, 5, 6), "average_attn_weights": False},
    ),
    "encoder layer": (
        lambda nn: nn.TransformerEncoderLayer(8, 2, activation="gelu", norm_first=True, **SMALL),
        (5, 8),
    ),
    "transformer": (
        lambda nn: nn.Transformer(8, 2, 2, 2, **SMALL),
        SOURCE,
        SEQUENCE,
        {
            "tgt_mask": FUTURE[:, :5],
            "tgt_is_causal": True,
            "src_key_padding_mask": PADDING,
            "memory_key_padding_mask": PADDING,
        },
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_a_module_matches_pytorch_in_training_and_then_in_evaluation(name, normal):
    build, *specs = LAYERS[name]
    torch.manual_seed(0)
    ours, theirs = build(nn), build(torch.nn)
    assert [(k, x.shape) for k, x in ours.state_dict().items()] == [
        (k, x.shape) for k, x in theirs.state_dict().items()
    ]
    for parameter in theirs.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    ours.load_state_dict(theirs.state_dict())

    def drawn(x):
        if isinstance(x, list):
            return tuple(map(drawn, x))
        return (
            torch.tensor(normal(*x) if isinstance(x, tuple) else x)
            if isinstance(x, tuple | np.ndarray)
            else x
        )

    kwargs = (
        {key: drawn(x) for key, x in specs.pop().items()} if isinstance(specs[-1], dict) else {}
    )
    args = list(map(drawn, specs))
    expected = leaves_of(theirs(*args, **kwargs))
    cotangents = map_leaves(torch.randn_like, expected)

    @eg.jit
    def step(args, kwargs, cotangents):
        outputs = leaves_of(ours(*args, **kwargs))
        return outputs + eg.gradients(outputs, ours.parameters(), cotangents)

    parameters = list(theirs.parameters())
    expected += torch.autograd.grad(expected, parameters, cotangents) if parameters else []
    actual = (
        step(args, kwargs, cotangents)
        + list(ours.buffers())
        + leaves_of(eg.jit(ours.eval())(*args, **kwargs))
    )
    expected += [*theirs.buffers(), *leaves_of(theirs.eval()(*args, **kwargs))]
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, 1e-4)


def test_a_second_lstm_starts_from_the_firsts_state(normal):
    ours, theirs = (
        lib.ModuleList(
            [lib.LSTM(28, 128, 2, batch_first=True), lib.LSTM(128, 128, 2, batch_first=True)]
        )
        for lib in (nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())

    def run(layers, x, h, c):
        return layers[1](*layers[0](x, (h.permute(1, 0, 2), c.permute(1, 0, 2))))[0]

    inputs = [torch.tensor(normal(*shape)) for shape in ((1, 28, 28), (1, 2, 128), (1, 2, 128))]
    assert_close(eg.jit(run)(ours, *inputs), run(theirs, *inputs), 1e-4)


def test_iln_modules_apply_their_parameters(normal):
    x, gamma = normal(2, 3, 4, 5), normal(2, 3)
    instance = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(
        x.var((2, 3), ddof=1, keepdims=True) + 1e-5
    )
    assert_close(nn.ILN(3, rho=1.7)(x), instance)
    assert_close(nn.AdaILN(3, rho=1)(x, gamma, gamma), (instance + 1) * gamma[..., None, None])


@pytest.mark.parametrize("need_weights", [False, True])
def test_valid_lengths_and_causality_are_masks(need_weights, normal):
    attend, x, lengths = (
        nn.MultiheadAttention(8, 2, batch_first=True),
        eg.tensor(normal(3, 6, 8)),
        np.array([6, 2, 0]),
    )

    def output(**masks):
        return eg.jit(attend)(x, x, x, need_weights=need_weights, **masks)[0].numpy()

    assert_close(
        output(valid_lens=lengths), output(key_padding_mask=np.arange(6) >= lengths[:, None])
    )
    assert not output(valid_lens=lengths)[2].any()
    for causal in ({"is_causal": True}, {"valid_lens": np.tile(np.arange(1, 7), (3, 1))}):
        assert_close(output(**causal), output(attn_mask=~np.tri(6, dtype=bool)))


@pytest.mark.parametrize(
    "name", ["xavier_normal_", "xavier_uniform_", "kaiming_normal_", "kaiming_uniform_"]
)
def test_initialisers_have_pytorchs_spread(name):
    torch.manual_seed(0)
    ours, theirs = (
        getattr(lib.nn.init, name)(lib.zeros(60, 100, 3, 3), 0.5).numpy() for lib in (eg, torch)
    )
    assert [ours.std(), np.abs(ours).mean()] == pytest.approx(
        [theirs.std(), np.abs(theirs).mean()], rel=0.02
    )


def test_an_argument_that_is_not_supported_raises():
    with pytest.raises(eg.ArgumentError, match="kernel_size"):
        nn.MaxPool2d(size=2)
    with pytest.raises(TypeError, match="proj_size"):
        nn.LSTM(2, 4, proj_size=2)


@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
@pytest.mark.parametrize("training", [True, False])
def test_tracking_can_be_switched_off_later(name, training, normal, interpreted):
    ours, theirs = (getattr(lib, name)(3, track_running_stats=True) for lib in (nn, torch.nn))
    for layer in (ours, theirs):
        layer.train(training).track_running_stats = False
    x = normal(4, 3, 5) + 2
    assert_close(ours(x), theirs(torch.tensor(x)).detach())
    for key, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], expected)


def test_attention_refuses_what_it_would_misread(normal, interpreted):
    attention, x = nn.MultiheadAttention(4, 2), normal(3, 1, 4)
    with pytest.raises(eg.DTypeError, match="bools or floats"):
        attention(x, x, x, attn_mask=eg.ones(3, 3, dtype=eg.uint8))
    with pytest.raises(eg.ShapeError, match="self-attention"):
        attention(x[:1], x, x, cache=nn.KVCache(8))
    with pytest.raises(eg.ArgumentError, match="memory_is_causal"):
        nn.TransformerDecoderLayer(4, 2, 4)(x, x, memory_is_causal=True, cache=nn.KVCache(8))
