import pytest
import torch

from kerneltui.workload.layouts import MOST_PARTS, parts_of
from kerneltui.workload.shapes import candidates, size_behind


def layouts(tensors):
    return [(tuple(one.shape), one.stride()) for one in tensors]


def first(make, points):
    calls = [layouts(make(*point)) for point in points]
    return next(candidates([f"x{place}" for place in range(len(calls[0]))], calls, calls[-1]))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [torch.empty(2, n, 8)],
        lambda n: [torch.empty(2, n, 4, 8).transpose(1, 2), torch.empty(2, 1, 1, n).expand(2, 1, n, n)],
        lambda n: [torch.empty(2, n, 24)[..., :8], torch.empty(2, n + 1)],
        lambda n: [torch.empty(2, 100, 8)[:, :n]],
        lambda n: [torch.empty(2, 3, n, n, memory_format=torch.channels_last)],
    ],
)
def test_formulas_give_the_layouts_of_a_size_that_was_not_seen(make):
    shapes = first(make, [(5,), (9,), (20,)])
    ((name, ends),) = shapes.ranges.items()
    assert ends == (5, 20)
    got = [tuple(tuple(eval(text, {name: 13}) for text in part) for part in one) for one in shapes.formulas]
    assert got == layouts(make(13))


def test_sizes_that_move_apart_get_a_range_each():
    def make(batch, length):
        return [torch.empty(batch, length)]

    assert first(make, [(2, 16), (4, 32)]).ranges == {"x0_dim0": (2, 4), "x0_dim1": (16, 32)}
    assert first(make, [(2, 16)]).ranges == {}


def test_multiples_and_then_the_largest_call_are_offered_next():
    calls = [layouts([torch.empty(n), torch.empty(2 * n)]) for n in (3, 7)]
    _, tied, fixed = candidates(["a", "b"], calls, calls[1])
    assert tied.formulas[1][0] == ("2 * a_dim0",)
    assert fixed == ({}, [(("7",), ("1",)), (("14",), ("1",))])


def test_an_int_may_follow_a_size():
    calls = [layouts([torch.empty(1, 4), torch.empty(3, n)]) for n in (5, 6)]
    assert size_behind([6, 7], calls) == (1, 1, 1)
    assert size_behind([6, 9], calls) is None


def test_a_size_that_was_always_a_multiple_may_stay_one():
    calls = [layouts([torch.empty(4 * batch, 8)]) for batch in (1, 2, 5)]
    _, stepped, _ = candidates(["x"], calls, calls[2])
    assert stepped == ({"x_dim0_by4": (1, 5)}, [(("4 * x_dim0_by4", "8"), ("8", "1"))])
    assert [stepped.serves(layouts([torch.empty(rows, 8)])) for rows in (12, 13, 24)] == [True, False, False]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [torch.empty(2, n + 1, 8)[:, 1:]],
        lambda n: [torch.empty(2, n + 1, 8)[:, -1], torch.empty(2, n)],
        lambda n: [torch.empty(2, n + 3, 4, 8)[:, 3:].transpose(1, 2)],
    ],
)
def test_a_slice_keeps_the_strides_of_what_it_was_cut_from(make):
    assert first(make, [(5,), (9,), (20,)]).serves(layouts(make(13)))


def test_calls_are_parted_only_where_no_one_problem_serves_them():
    def counts(tensors):
        return [len(part) for part in parts_of([tuple(layouts(call)) for call in tensors])]

    def window(length):
        return [torch.empty(2, length), torch.empty(2, min(length, 7), 4)[:, -6:]]

    assert counts([torch.empty(batch, n, 8)] for batch in (1, 3) for n in (1, 5)) == [4]
    assert counts(map(window, range(3, 13))) == [6, 4]
    assert counts([x] for n in (3, 5) for x in (torch.empty(n, 8), torch.empty(8, n).T)) == [2, 2]
    assert counts([torch.empty(2, n, 4)[:, 0]] for n in range(2, 40)) == [1] * (MOST_PARTS - 1) + [39 - MOST_PARTS]
