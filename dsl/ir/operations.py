"""What an expression's node can be. `verifier.py` says where each is allowed."""

from __future__ import annotations

from enum import Enum, auto


class _Word(Enum):
    """Prints as its name in lower case. Tuning logs are keyed by digests of that text."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and every new node is hashed

    @staticmethod
    def _generate_next_value_(name: str, *_: object) -> str:
        return name.lower()

    def __str__(self) -> str:
        return str(self._value_)


class Op(_Word):
    """Where a comment names a value, that is the node's `value`."""

    CONST = auto()  # the number
    VAR = auto()  # a `Variable`
    LINEAR = auto()  # (coefficients, constant): an int64 sum of multiples of its arguments
    READ = auto()  # the tensor; its arguments are the subscripts
    SIZE = auto()  # a `Length`. A pass replaces it by a read of what each call supplies.

    # The primitives. `primitives.py` has their meanings.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FMA = auto()
    NEG = auto()
    ABS = auto()
    FLOORDIV = auto()
    MOD = auto()
    MAX = auto()
    MIN = auto()
    POW = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    RSQRT = auto()
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    ATAN2 = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    TRUNC = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NONNEGATIVE = auto()
    ZERO = auto()
    AND = auto()
    OR = auto()
    NOT = auto()
    BITAND = auto()
    BITOR = auto()
    BITXOR = auto()
    SHL = auto()
    SHR = auto()
    LSHR = auto()
    SELECT = auto()
    CAST = auto()
    BITCAST = auto()
    DETACH = auto()

    # Only in what a lambda gave, until that has been cut into stages.
    REDUCE = auto()  # (reducer, variables); its arguments are the body and the condition
    EXTENT = auto()  # the variable whose extent it is

    # Added by schedules.
    LOAD = auto()  # a `Buffer`; its arguments are (address, valid). Zero where it is not valid.
    RESULT = auto()  # stands for what a nest's reduction gives, until the nest becomes loops
    SHUFFLE = auto()  # lane numbers, which it picks from its two arguments laid end to end
    ANY = auto()  # whether its argument holds in some lane
    PAIRED_FMA = auto()  # (a, b, total), where each int32 is two bfloat16s: adds both products
    CALL = auto()  # the name of a function in the back end's prelude

    # Added by `legalize`.
    TRUNCDIV = auto()  # C's division, with a divisor that cannot trap
    TRUNCMOD = auto()
    SATURATE = auto()  # float to int64, clamped, with NaN as 0
    LIBM = auto()  # the name of a C math function
    BRANCH = auto()  # a select on one condition for all lanes, which may skip the other side


class Reducer(_Word):
    """How the terms of a reduction or a scatter are combined."""

    NONE = ""  # there is one term
    SUM = auto()
    PROD = auto()
    MAX = auto()
    MIN = auto()
    LOGSUMEXP = auto()

    def __bool__(self) -> bool:
        return bool(self._value_)
