"""Each generator's forms as cases for `check_halves`, with their rewrites forced."""

import random
from functools import partial

import grammar
import layout_grammar
import mask_grammar
import streamed_forms
from halves import check_halves
from routed_forms import Experts, sorting_always
from scan_grammar import Recurrence, rewriting_eagerly

import eingrad as eg
from eingrad.runtime.registry import as_device


def operators(seed, device):
    operator = grammar.Generator(random.Random(4000 + seed)).operator()
    if arrays := operator.arguments():
        check_halves(operator.function(), arrays, seed, device)


def streamed(seed, device):
    form, _, arrays = streamed_forms.generated(seed)
    with streamed_forms.always_streaming(as_device(device).machine):
        check_halves(form, arrays, seed, device)


def masked(seed, device):
    case = mask_grammar.case(seed, device, longest=96)
    with mask_grammar.small_blocks(16, as_device(device).machine if seed % 5 < 3 else None):
        check_halves(case.forward, case.arrays, seed, device, 2e-4)


def experts(seed, device):
    form = Experts(seed)
    with sorting_always():
        tolerance = {"float32": 1e-4, "bfloat16": 4e-2}.get(form.dtype, 1e-8)
        check_halves(form.forward, form.inputs(), seed, device, tolerance)


def scans(seed, device):
    recurrence, names = Recurrence.generated(4000 + seed), {}
    exec(recurrence.source, names)
    with rewriting_eagerly():
        check_halves(partial(names["f"], eg, eg.scan), recurrence.arrays, seed, device)


def layouts(seed, device):
    network = layout_grammar.network(seed)
    check_halves(network.function(eg), network.arrays("float64"), seed, device)


FAMILIES = (operators, streamed, masked, experts, scans, layouts)
