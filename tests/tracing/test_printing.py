"""`eg.print` prints what Python's would, at each call."""

import pytest

import eingrad as eg


def shown(x, rate, show):
    y = x * 2
    show("before", {"y": y}, rate, x.shape[0], sep="|")
    y += 1
    show(y[0], end="!\n")
    return y


def test_each_call_prints_its_own_values(capsys):
    calls = [(eg.arange(float(n)), n / 4) for n in (2, 3, 4)]
    with eg.interpreted():
        for call in calls:
            shown(*call, print)
    expected, compiled = capsys.readouterr().out, eg.jit(shown)
    for call in calls:
        compiled(*call, eg.print)
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("wrap", [lambda f: f, eg.jit])
def test_scans_print_each_step_in_order(wrap, capsys, interpreted):
    def inner(total, x):
        eg.print("inner", x)
        return total + x, None

    def outer(total, row):
        total, _ = eg.scan(inner, total, row, reverse=True)
        eg.print("outer", total)
        return total, total

    _, totals = wrap(lambda x: eg.scan(outer, eg.zeros(()), x))(eg.tensor([[1.0, 2], [3, 4]]))
    steps = zip("iioiio", (2, 1, 3, 4, 3, 10), strict=True)
    lines = [f"{'inner' if kind == 'i' else 'outer'} tensor({n}.)" for kind, n in steps]
    assert capsys.readouterr().out.splitlines() == lines and totals.tolist() == [3, 10]


@pytest.mark.parametrize("wrap", [lambda f: f, eg.jit])
def test_hooks_and_rules_print_gradients(wrap, capsys, interpreted):
    w, tapped = eg.nn.Parameter(1.0), eg.op(lambda x: x * 1)
    tapped.gradient(lambda dy, y, x: (eg.print("rule", dy), dy)[1])
    w.register_hook(eg.print)
    step = wrap(lambda: (tapped(w * 2) * 3).backward())
    step(), step(), step()
    assert capsys.readouterr().out == "rule tensor(3.)\ntensor(6.)\n" * 3


def test_what_cannot_print_says_so(tmp_path):
    with pytest.raises(eg.TraceError, match="whole tensors"):
        eg.compute(lambda i: (eg.print(i), i)[1], 3)
    with pytest.raises(eg.ArgumentError, match="prints"):
        eg.jit(eg.print).compile(eg.ones(1)).save(tmp_path / "saved")
