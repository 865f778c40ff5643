import networkx as nx
import numpy as np
import pytest

import eingrad as eg
from eingrad import nn, optim


@eg.op
def conv1d(x, w, stride=1):
    return eg.compute(lambda n, o, t: eg.sum(lambda c, k: x[n, c, stride * t + k] * w[o, c, k]))


X, W = np.zeros((2, 3, 21), "f"), np.zeros((8, 3, 3), "f")


def test_explain_shows_the_forward_the_backward_and_the_kernels():
    report = eg.explain(conv1d, X, W, stride=2)
    assert report.forward == "y[n, o, t] = sum(c < 3, k < 3) x[n, c, 2*t + k] * w[o, c, k]"
    assert "dw[o, c, k] = sum(n < 2, t < 10) dy[n, o, t] * x[n, c, k + 2*t]" in report.backward
    assert "dx[n, c, i] = s1[i % 2, n, c, i // 2]" in report.backward
    assert report.kernels.startswith("1. conv1d (contraction) stores y")
    assert [line for line in str(report).splitlines() if line[:1].isalpha()] == [
        "Inputs",
        "Forward",
        "Backward",
        "Kernels",
    ]


def test_explain_shows_lookups_and_scans_plainly():
    lookup = eg.explain(
        lambda table, ids: eg.compute(lambda t: table[ids[t]]), np.zeros(9, "f"), np.zeros(4, int)
    )
    assert lookup.forward == "y[t] = table[ids[t]]" and "dtable[ids[t]] += dy[t]" in lookup.backward
    loop = eg.explain(lambda xs: eg.scan(lambda c, x: (c * x, None), 1.0, xs)[0], np.zeros(5, "f"))
    assert (
        "for each of 5 steps" in loop.forward and "backwards for each of 5 steps" in loop.backward
    )


@pytest.mark.parametrize("report", [eg.explain, eg.profile])
def test_a_report_changes_no_state(report):
    model = nn.Sequential(nn.Linear(21, 4), nn.Dropout())
    opt = optim.AdamW(model.parameters())
    step = eg.jit(lambda x: opt.step(eg.gradients(model(x).sum(), opt.params)))
    step(X)
    moments = [x for state in opt.state.values() for x in state.values()]
    state = [*model.parameters(), *moments, eg.manual_seed(1).state]
    before = [x.tolist() for x in state]
    assert "optimizer_step" in str(report(step, X))
    assert [x.tolist() for x in state] == before


def test_profile_gives_each_kernel_its_share_rate_and_line():
    report = eg.profile(eg.grad(lambda x, w: conv1d(x, w).square().sum(), 1), X, W)
    assert sum(kernel.share for kernel in report.kernels) == pytest.approx(1)
    assert sum(kernel.flops for kernel in report.kernels) == 2 * (2 * 2 * 8 * 19 * 9)
    assert "GFLOP/s" in str(
        report
    ) and f"test_reports.py:{conv1d.__wrapped__.__code__.co_firstlineno + 2}" in str(report)


def test_the_graph_can_be_drawn_and_names_stay_text(tmp_path):
    def f(x, w):
        return conv1d(x, w).tanh()

    f.__name__ = r"$\oops$ [red]<b>"
    program = eg.op(f).compile(X, W)
    assert nx.is_directed_acyclic_graph(program.graph) and {"x", "w"} <= set(program.graph)
    program.draw(tmp_path / "graph.png")
    eg.draw(program.graph, tmp_path / "graph.svg")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    assert "oops$ [red]&lt;b&gt;" in (tmp_path / "graph.svg").read_text()
    assert f.__name__ in str(eg.profile(eg.op(f), X, W))
    with pytest.raises(eg.FileError):
        program.draw(tmp_path / "graph.nonsense")


@pytest.mark.parametrize(("target", "comment"), [(None, ";"), ("nvidia/nvidia-a100", "//")])
def test_a_name_cannot_leave_its_comment_in_generated_source(target, comment):
    def f(x):
        return x + 1

    f.__name__ = "é\n#error oops\r*/ oops\\"
    lines = [
        line for line in eg.op(f).compile(X, target=target).source().splitlines() if "oops" in line
    ]
    assert len(lines) == 1 and lines[0].startswith(comment) and not lines[0].endswith("\\")
