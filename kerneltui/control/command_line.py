"""The command that asks for the same as a form."""

import shlex
from collections.abc import Iterable, Sequence

from kerneltui.control.create import NO_MODEL, NewSearch
from kerneltui.search.options import EngineOptions
from kerneltui.store.catalog import command_word


def command_line(
    verb: str, subjects: Sequence[str], new: NewSearch, engine: EngineOptions, blocks: Sequence[str] = ()
) -> str:
    """`subjects` are its problems, or its workload."""
    origin = new.origin and command_word(new.origin)
    flags: dict[str, Iterable[object]] = {
        "from": [origin and ":".join(filter(None, [origin, new.origin_branch]))],
        "name": [new.name],
        "block": blocks,
        "seed": new.seeds,
        "set": new.sets,
        "range": new.ranges,
        "also": new.also,
        "model": [NO_MODEL] if new.models == () else new.models or (),
        "base-url": [new.base_url],
        "price": [new.price and ",".join(map(_word, new.price))],
        **{name.replace("_", "-"): [value] for name, value in new.config.items()},
        "hint": new.hints,
        "gpus": [",".join(map(str, engine.gpus))],
        "ray": [engine.ray],
        "notify": [new.notify],
        "stage": [engine.stage],
    }
    words = ["kerneltui", verb, *(f"./{one}" if one.startswith("-") else one for one in subjects)]
    for flag, value in ((flag, value) for flag, values in flags.items() for value in values):
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{flag}")
        elif value not in (None, ""):
            words += [f"--{flag}", _word(value)]
    return shlex.join(words)


def _word(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)
