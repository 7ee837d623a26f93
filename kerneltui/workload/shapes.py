"""Finds the few sizes that the shapes and strides of a block's calls follow, as formulas for its problem."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kerneltui.problem.ranges import MAX_RANGES

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's shape and strides
Column = tuple[int, ...]  # one number, over all the calls
_MOST_FACTORS = 3
_RANGE = re.compile(r"(?:(\d+) \* )?(\w+)")


class Shapes(NamedTuple):
    ranges: dict[str, tuple[int, int]]
    formulas: list[tuple[tuple[str, ...], tuple[str, ...]]]  # of each input's shape and strides

    def serves(self, call: Sequence[Layout]) -> bool:
        """Whether some point of the ranges gives the call's layouts, as a patch demands before it runs a kernel."""
        point: dict[str, int] = {}
        for (texts, _), (shape, _) in zip(self.formulas, call, strict=True):
            for text, size in zip(texts, shape, strict=True):
                if (found := _RANGE.fullmatch(text)) and found[2] in self.ranges:
                    point[found[2]] = size // int(found[1] or 1)
        return all(low <= point[name] <= high for name, (low, high) in self.ranges.items()) and all(
            _gives(*formulas, layout, point) for formulas, layout in zip(self.formulas, call, strict=True)
        )


def _gives(shape: Sequence[str], strides: Sequence[str], layout: Layout, point: Mapping[str, int]) -> bool:
    sizes, steps = eval(_compiled((*shape,), (*strides,)), {}, point)
    return sizes == layout[0] and all(size == 1 or a == b for size, a, b in zip(sizes, steps, layout[1], strict=True))


@functools.lru_cache(maxsize=1024)
def _compiled(*parts: tuple[str, ...]) -> Any:
    return compile(", ".join(f"({''.join(f'{text}, ' for text in part)})" for part in parts), "<formulas>", "eval")


def candidates(names: Sequence[str], calls: Sequence[Sequence[Layout]], largest: Sequence[Layout]) -> Iterator[Shapes]:
    """The most general first, and the `largest` call alone last. Only the block itself can tell which ones work."""
    distinct = list(dict.fromkeys(map(tuple, calls)))
    seen: list[Shapes] = []
    for multiples, steps in ((False, False), (True, False), (True, True)):
        shapes = fit(names, distinct, multiples, steps)
        if (
            shapes.ranges
            and len(shapes.ranges) <= MAX_RANGES
            and shapes not in seen
            and any(map(shapes.serves, distinct))
        ):
            seen.append(shapes)
            yield shapes
    yield fit(names, [largest])


def fit(
    names: Sequence[str], calls: Sequence[Sequence[Layout]], multiples: bool = False, steps: bool = False
) -> Shapes:
    """Sizes that differ by a constant share a range. With `multiples`, so do those that are multiples of another.
    With `steps`, a size that was always a multiple of some number stays one, as a count of windows or patches must."""
    shapes = [list(zip(*(call[place][0] for call in calls), strict=True)) for place in range(len(names))]
    strides = [list(zip(*(call[place][1] for call in calls), strict=True)) for place in range(len(names))]
    labels: dict[Column, str] = {}
    for name, shape in zip(names, shapes, strict=True):
        for axis, column in enumerate(shape):
            if len(set(column)) > 1:
                labels.setdefault(column, f"{name}_dim{axis}")
    bases: dict[str, Column] = {}
    formulas: dict[Column, str] = {}
    for column in sorted(labels, key=lambda column: (max(column) - min(column), min(column))):
        if not (formula := _followed(column, bases, multiples)):
            step = math.gcd(*column) if steps else 1
            name = labels[column] + f"_by{step}" * (step > 1)
            bases[name], formula = tuple(size // step for size in column), _product(step, [name])
        formulas[column] = formula
    found = []
    for place, (shape, stride) in enumerate(zip(shapes, strides, strict=True)):
        sizes = tuple(formulas.get(column, str(column[0])) for column in shape)
        texts = _strides(shape, stride, formulas)
        points = ({name: base[at] for name, base in bases.items()} for at in range(len(calls)))
        if not all(_gives(sizes, texts, call[place], point) for call, point in zip(calls, points, strict=True)):
            texts = _sliced(shape, stride, bases) or texts
        found.append((sizes, texts))
    return Shapes({name: (min(column), max(column)) for name, column in bases.items()}, found)


def _followed(column: Column, bases: Mapping[str, Column], multiples: bool) -> str:
    return next(filter(None, (_follows(column, name, base, multiples) for name, base in bases.items())), "")


def _follows(column: Column, name: str, base: Column, multiples: bool) -> str:
    factor = (max(column) - min(column)) // (max(base) - min(base)) if multiples else 1
    offset = column[0] - factor * base[0]
    if not factor or any(value != factor * size + offset for value, size in zip(column, base, strict=True)):
        return ""
    return f"{factor} * " * (factor != 1) + name + f" {'-+'[offset > 0]} {abs(offset)}" * (offset != 0)


def _strides(shape: Sequence[Column], strides: Sequence[Column], formulas: dict[Column, str]) -> tuple[str, ...]:
    """Each as a product of sizes. One that is no such product closes its gaps."""
    known = list(dict.fromkeys([*(column for column in shape if column in formulas), *formulas]))[:8]
    found = []
    for axis, stride in enumerate(strides):
        products = (itertools.combinations_with_replacement(known, count) for count in range(_MOST_FACTORS + 1))
        for factors in itertools.chain.from_iterable(products):
            volumes = [math.prod(factor[call] for factor in factors) for call in range(len(stride))]
            constant = stride[0] // volumes[0]
            if all(constant * volume == step for volume, step in zip(volumes, stride, strict=True)):
                break
        else:
            if max(shape[axis]) > 1:
                return _dense(shape, strides, formulas)
            found.append(_dense(shape, strides, formulas)[axis])
            continue
        found.append(_product(constant, [formulas[factor] for factor in factors]))
    return tuple(found)


def _dense(shape: Sequence[Column], strides: Sequence[Column], formulas: dict[Column, str]) -> tuple[str, ...]:
    """With the axes in the same order in memory."""
    found, constant, factors = {}, 1, list[str]()
    for axis in sorted(range(len(shape)), key=lambda axis: (max(strides[axis]), -axis)):
        if not any(strides[axis]):
            found[axis] = "0"
            continue
        found[axis] = _product(constant, factors)
        if shape[axis] in formulas:
            factors.append(formulas[shape[axis]])
        else:
            constant *= shape[axis][0]
    return tuple(found[axis] for axis in range(len(shape)))


def _sliced(shape: Sequence[Column], strides: Sequence[Column], bases: Mapping[str, Column]) -> tuple[str, ...]:
    """Those of a part of a dense tensor whose sizes are no input's, such as `x[:, 1:]`. Empty if it is none."""
    axes = [axis for axis in range(len(shape)) if max(shape[axis]) > 1 and any(strides[axis])]
    found, constant, factors = ["0" if not any(stride) else "1" for stride in strides], 1, list[str]()
    inner_size = inner_stride = (1,) * len(shape[0])
    for axis in sorted(axes, key=lambda axis: (max(strides[axis]), -axis)):
        if not all(inner_stride) or any(step % inner for step, inner in zip(strides[axis], inner_stride, strict=True)):
            return ()
        extent = tuple(step // inner for step, inner in zip(strides[axis], inner_stride, strict=True))
        gaps = {whole - part for whole, part in zip(extent, inner_size, strict=True)}
        # At no point of the ranges may the part be larger than the whole.
        if min(gaps) < 0 or all(len(set(column)) > 1 for column in (gaps, extent, inner_size)):
            return ()
        if len(set(extent)) == 1:
            constant *= extent[0]
        elif formula := _followed(extent, bases, False) or _followed(extent, bases, True):
            factors.append(formula)
        else:
            return ()
        found[axis], inner_size, inner_stride = _product(constant, factors), shape[axis], strides[axis]
    return tuple(found)


def _product(constant: int, factors: Sequence[str]) -> str:
    terms = [str(constant)] * (constant != 1 or not factors) + list(factors)
    return " * ".join(f"({term})" if " " in term and len(terms) > 1 else term for term in terms)


def size_behind(values: Sequence[int], calls: Sequence[Sequence[Layout]]) -> tuple[int, int, int] | None:
    """The input, the axis and the offset that give each call's value, as a cache's length gives its count of tokens."""
    for place, (shape, _) in enumerate(calls[0]):
        for axis, size in enumerate(shape):
            offset = values[0] - size
            if all(call[place][0][axis] + offset == value for call, value in zip(calls, values, strict=True)):
                return place, axis, offset
    return None
