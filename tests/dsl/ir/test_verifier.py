"""The verifier refuses each kind of ill-formed code. All other tests show that it takes the rest."""

import pytest

from eingrad.dsl.ir import affine, primitives
from eingrad.dsl.ir.algebra import apply
from eingrad.dsl.ir.dtypes import BOOL, FLOAT32, INT64, DType
from eingrad.dsl.ir.expr import make
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import Input
from eingrad.dsl.ir.verifier import FORMS, Dialect, IllFormedError, verify_expressions
from eingrad.schedules.loops import Assign, Buffer, For, Pointer, Store, lane, loop
from eingrad.schedules.verifier import verify_loops

(INDEX,) = affine.variables([8])
TENSOR = Input(shape=(8,), dtype=FLOAT32)
X, HALF = TENSOR.element, Input(shape=(8,), dtype=DType.float16).element
MEMORY = Pointer(Buffer(FLOAT32, 8, "argument"))
LOADED = MEMORY.load(INDEX)


def test_every_operation_has_a_form_and_every_primitive_a_meaning():
    assert set(Op) - FORMS.keys() == {Op.RESULT}
    staged = {op for op, form in FORMS.items() if Dialect.STAGED in form.dialects}
    leaves_and_casts = {Op.CONST, Op.VAR, Op.LINEAR, Op.READ, Op.SIZE, Op.CAST, Op.BITCAST}
    assert staged - primitives.MEANING.keys() == leaves_and_casts


@pytest.mark.parametrize(
    ("e", "dialect", "rule"),
    [
        (make(Op.ADD, (X, INDEX), FLOAT32), Dialect.STAGED, "wrong types"),
        (make(Op.ADD, (HALF, HALF), HALF.dtype), Dialect.STAGED, "wrong types"),
        (make(Op.EXP, (INDEX,), INT64), Dialect.CAPTURED, "wrong types"),
        (make(Op.SELECT, (X, X, X), FLOAT32), Dialect.STAGED, "wrong types"),
        (make(Op.READ, (INDEX, INDEX), FLOAT32, TENSOR), Dialect.STAGED, "wrong types"),
        (make(Op.LT, (X,), BOOL), Dialect.STAGED, "number of arguments"),
        (make(Op.EXTENT, (), INT64, INDEX), Dialect.STAGED, "no such operation"),
        (apply(Op.DETACH, X), Dialect.SIMPLIFIED, "no such operation"),
        (LOADED, Dialect.SIMPLIFIED, "no such operation"),
        (X, Dialect.SCHEDULED, "no such operation"),
        (make(Op.RESULT, (), FLOAT32), Dialect.SCHEDULED, "no such operation"),
        (apply(Op.EXP, LOADED), Dialect.LEGAL, "no such operation"),
        (apply(Op.MAX, LOADED, 0), Dialect.LEGAL, "another meaning"),
    ],
)
def test_an_ill_formed_expression(e, dialect, rule):
    with pytest.raises(IllFormedError, match=rule):
        verify_expressions([e], dialect)


COPY = [Assign([MEMORY.store(INDEX, LOADED)])]


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (COPY, "outside its loop"),
        ([For(INDEX, affine.integer(0), affine.integer(9), COPY)], "leaves its range"),
        (loop(INDEX, [Assign([Store(MEMORY.buffer, INDEX, INDEX)])]), "needs float32"),
        ([Assign([MEMORY.store(lane(4), MEMORY.load(lane(8)))])], "differ in width"),
    ],
)
def test_ill_formed_loops(body, rule):
    verify_loops(loop(INDEX, COPY))
    with pytest.raises(IllFormedError, match=rule):
        verify_loops(body)
