"""Arithmetic on sizes."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def rounded_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
