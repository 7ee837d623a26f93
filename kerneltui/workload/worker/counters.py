"""Makes an input of an int that changes from call to call and follows no size, such as a cache's count of tokens.

It travels as the length of a tensor of one byte, less 1. So it gets a range, is checked over that range, and is read
with no wait for the device.
"""

from collections.abc import Iterator, Sequence

from kerneltui.runtime.block.templates import Template
from kerneltui.workload.shapes import size_behind
from kerneltui.workload.worker.forms import Form, Hole, Layout, carrier_of
from kerneltui.workload.worker.survey import Call

_LARGEST = 2**31 - 2  # that a range can hold


def carry_counters(calls: Sequence[Call]) -> tuple[Hole, ...]:
    """Leaves the calls, which have one form, as a `CallReader` with the returned counters reads them."""
    if isinstance(form := calls[0].form, str):
        return ()
    counters: list[Hole] = []
    for hole in _holes(form.call):
        values = [call.integers[hole.number] for call in calls]
        if 0 <= min(values) < max(values) <= _LARGEST and not size_behind(values, [call.layouts for call in calls]):
            counters.append(hole)
            for call, value in zip(calls, values, strict=True):
                call.layouts += (Layout((value + 1,), (0,)),)
    if counters:
        form = _with_carriers(form, counters)
        for call in calls:
            call.form = form
    return tuple(counters)


def _holes(template: Template) -> Iterator[Hole]:
    if isinstance(template, Hole):
        yield template
    elif isinstance(template, tuple):
        for part in template:
            yield from _holes(part)


def _with_carriers(form: Form, counters: Sequence[Hole]) -> Form:
    """They are the last inputs, so the numbers of the new tensors move up."""

    def moved(number: int) -> int:
        return number + len(counters) * (number >= len(form.inputs))

    def renumbered(template: Template) -> Template:
        match template:
            case ("tensor", int(number)):
                return "tensor", moved(number)
        return tuple(map(renumbered, template)) if isinstance(template, tuple) else template

    return form._replace(
        inputs=(*form.inputs, *map(carrier_of, counters)),
        result=renumbered(form.result),
        updates=tuple((node, key, renumbered(new)) for node, key, new in form.updates),
        outputs=tuple(map(moved, form.outputs)),
    )
