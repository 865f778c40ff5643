"""The method's arithmetic: how a tile's elements become its points, and its products the results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce

from ....dsl.ir import algebra
from ....dsl.ir.expr import Expr
from ....dsl.ir.operations import Op

Matrix = Sequence[Sequence[float]]
Place = tuple[int, ...]  # a number for each slide
Grid = dict[Place, Expr]

# The sum over all points of the three factors' product is that of `pair[i] * taps[k] * image[i + k]`.
# So the transpose of either of the last two gives its side from the other two.
OF_IMAGE = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)
OF_TAPS = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
OF_PAIR = (1, 0), (1, 1), (1, -1), (0, 1)


def grid_of(side: int, rank: int, element: Callable[[Place], Expr]) -> Grid:
    return {place: element(place) for place in itertools.product(range(side), repeat=rank)}


def points_of(elements: Grid, matrix: Matrix) -> list[Expr]:
    """In the order of their numbers."""
    return [point for _, point in sorted(_along_each_axis(elements, matrix).items())]


def results_of(products: Sequence[Expr], rank: int, matrix: Matrix) -> Grid:
    """From each point's product, in the order of their numbers."""
    remaining = iter(products)
    grid = grid_of(len(matrix), rank, lambda _: next(remaining))
    return _along_each_axis(grid, list(zip(*matrix, strict=True)))


def _along_each_axis(grid: Grid, matrix: Matrix) -> Grid:
    for _ in next(iter(grid)):  # each turn moves the axis that it has done to the end
        grid = {
            (*rest, number): _combination([(c, grid[k, *rest]) for k, c in enumerate(row) if c])
            for rest in dict.fromkeys(place[1:] for place in grid)
            for number, row in enumerate(matrix)
        }
    return grid


def _combination(terms: list[tuple[float, Expr]]) -> Expr:
    def plus(total: Expr, term: tuple[float, Expr]) -> Expr:
        if abs(term[0]) == 1:
            return algebra.apply(Op.ADD if term[0] > 0 else Op.SUB, total, term[1])
        return algebra.apply(Op.FMA, *term, total)

    first, *others = sorted(terms, key=lambda term: -term[0])
    return reduce(plus, others, algebra.apply(Op.MUL, *first))
