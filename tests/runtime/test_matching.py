"""A call matches its own template, and no other call does."""

import copy
import enum
import random
from collections import OrderedDict, namedtuple

import pytest
import torch

from kerneltui.runtime.block.describe import Describer
from kerneltui.runtime.block.matching import matcher_of
from kerneltui.runtime.block.templates import Scope

Pair = namedtuple("Pair", "first second")
Colour = enum.Enum("Colour", "RED BLUE")
TEXTS = ["", "it's", '"): return True #', "a\nb", "{value}"]
PLAIN = [None, True, False, 0, 1, -7, 1.0, 0.5, torch.float16, torch.int64, Colour.RED, Colour.BLUE, Pair, *TEXTS]


class Options:
    pass


class Cache:
    def __init__(self, entries):
        self.entries = entries


def draw_value(draw, met, depth=3):
    kind = draw.choice(["plain", "tensor", "met"] + ["sequence", "mapping", "object", "pair"] * depth)
    if kind == "plain" or (kind == "met" and not met):
        return draw.choice([*PLAIN, torch.Size([2, 3]), frozenset([1, 2]), {1}])
    if kind == "met":
        return draw.choice(met)
    parts = [
        draw_value(draw, met, depth - 1)
        for _ in range(0 if kind == "tensor" else 2 if kind == "pair" else draw.randrange(3))
    ]
    named = dict(zip(draw.sample(TEXTS, 2), parts, strict=False))
    made = {
        "tensor": lambda: torch.empty(1),
        "sequence": lambda: draw.choice([list, tuple])(parts),
        "mapping": lambda: draw.choice([dict, OrderedDict])(named),
        "object": Options,
        "pair": lambda: Pair(*parts),
    }[kind]()
    if kind == "object":
        vars(made).update(named)
    met.append(made)
    return made


def in_any_order(template):
    """A match does not ask for the order of keys."""
    if type(template) is not tuple:
        return type(template), template
    if template[:1] in [("dict",), ("ordered",), ("object",)]:
        return *template[:-1], frozenset((key, in_any_order(item)) for key, item in template[-1])
    return tuple(map(in_any_order, template))


@pytest.mark.parametrize("seed", range(3))
def test_a_value_matches_its_own_template_and_no_other(seed):
    draw = random.Random(seed)
    values = [draw_value(draw, [], draw.randrange(4)) for _ in range(120)]
    templates = [Describer().describe(value, "") for value in values]
    for value, template in zip(values, templates, strict=True):
        match, describer, scope, twin = matcher_of(template), Describer(), Scope(None), copy.deepcopy(value)
        describer.describe(twin, "")
        assert match(twin, scope)
        assert [id(scope.tensors[number]) for number in sorted(scope.tensors)] == list(map(id, describer.tensors))
        assert list(map(id, scope.nodes)) == list(map(id, describer.nodes))
        for other, its_template in zip(values, templates, strict=True):
            if match(other, Scope(None)):  # a template of two tensors also takes one that is given twice
                assert in_any_order(its_template) == in_any_order(template) or "('tensor', 1)" in repr(template)


def test_a_tensor_that_was_given_twice_must_be_again():
    x, y = torch.empty(1), torch.empty(1)
    match = matcher_of(Describer().describe((x, x), ""))
    assert (match((y, y), Scope(None)), match((x, y), Scope(None))) == (True, False)


@pytest.mark.parametrize("entries", [list, lambda items: dict(enumerate(items))])
def test_a_layer_is_held_only_to_its_own_entry_of_a_cache(entries):
    def cache(*items):
        return Cache(entries(items))

    x = torch.empty(1)
    filled, empty = (matcher_of(Describer(1).describe(it, "")) for it in (cache(x, x), cache(x)))
    assert filled(cache(None, None, x), scope := Scope(2))
    assert scope.tensors == {0: x}
    assert not any(filled(it, Scope(at)) for it, at in [(cache(x, None), 1), (cache(x), 1), (cache(x), None)])
    assert (empty(cache(x, x), Scope(2)), empty(cache(x, x), Scope(1))) == (True, False)
