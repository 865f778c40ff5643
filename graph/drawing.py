"""Draws a program's graph as a picture, with a colour for each kernel."""

from __future__ import annotations

import colorsys
import os

import networkx as nx

from ..base.plots import saved_figure

_COLUMN_INCHES, _ROW_INCHES = 2.1, 0.8
_MOST_INCHES = 300  # keeps a raster image within what libraries will write and open


def draw(graph: nx.DiGraph[str], path: str | os.PathLike[str]) -> None:
    """Write a `Program.graph` to `path`, as PNG, SVG or PDF. Data flows downwards.

    >>> program = eg.jit(lambda x: x.exp().sum()).compile(eg.zeros(8))
    >>> eg.draw(program.graph, "graph.svg")
    """
    rows = _rows(graph)
    place = {
        node: (k - (len(row) - 1) / 2, -depth)
        for depth, row in enumerate(rows)
        for k, node in enumerate(row)
    }
    columns = max(map(len, rows), default=1)
    size = (_COLUMN_INCHES * columns, _ROW_INCHES * max(len(rows), 1))
    scale = min(1, _MOST_INCHES / max(size))
    with saved_figure(path, (size[0] * scale, size[1] * scale)) as axes:
        axes.set(xlim=(-columns / 2, columns / 2), ylim=(0.5 - len(rows), 0.5))
        axes.axis("off")
        boxes = {}
        for node, data in graph.nodes(data=True):
            kernel = data["kernel"]
            role = "" if kernel is None else f"\n{data['operator']}, kernel {kernel + 1}"
            style = {
                "boxstyle": "round",
                "facecolor": "white" if kernel is None else _tint(kernel),
                "edgecolor": "0.4",
            }
            label = f"{node} {list(data['shape'])}{role}"
            boxes[node] = axes.text(
                *place[node],
                label,
                ha="center",
                va="center",
                size=8 * scale,
                bbox=style,
                parse_math=False,
            )
        for source, target in graph.edges:
            bend = 0.25 if place[source][1] - place[target][1] > 1 else 0
            arrow = {"arrowstyle": "->", "color": "0.45", "connectionstyle": f"arc3,rad={bend}"}
            ends = {
                "patchA": boxes[source].get_bbox_patch(),
                "patchB": boxes[target].get_bbox_patch(),
            }
            axes.annotate("", place[target], place[source], arrowprops=arrow | ends, zorder=1)


def _tint(number: int) -> tuple[float, float, float]:
    return colorsys.hls_to_rgb(number * 0.618 % 1, 0.88, 0.7)  # golden steps keep neighbours apart


def _rows(graph: nx.DiGraph[str]) -> list[list[str]]:
    """Each node as low as its readers allow, and near them."""
    rows = [list(row) for row in nx.topological_generations(graph.reverse(copy=False))]
    column: dict[str, float] = {}
    for row in rows:
        row.sort(
            key=lambda node: (
                sum(column[r] for r in graph.successors(node)) / (len(graph.succ[node]) or 1)
            )
        )
        column |= {node: k - (len(row) - 1) / 2 for k, node in enumerate(row)}
    return rows[::-1]
