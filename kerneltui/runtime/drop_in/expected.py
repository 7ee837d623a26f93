"""What a module's description is held to.

Dynamo guards on every value that it reads, and tests those guards before each compiled call. These never change, so it
gets them from functions that it runs and does not trace, and guards on one key in their place.
"""

import itertools
from collections.abc import Mapping
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from .fallbacks import at_trace_time
from .nests import PLAIN, shown

_BY_VALUE = (*PLAIN, CodeType)
_LITERALS = (type(None), bool, int, float, str)
_numbers = itertools.count()
_live: WeakValueDictionary[str, Any] = WeakValueDictionary()


def _key_for(owner: object) -> str:
    """Text, since Dynamo makes a symbol of an int that varies."""
    _live[key := str(next(_numbers))] = owner
    return key


class Lookups:
    """The attributes that the reference has or looks for, by the path of their owner."""

    def __init__(self, names: dict[str, tuple[str, ...]], complete: bool) -> None:
        self.names, self._key = names, _key_for(self)
        self.complete = complete  # it was seen to read no other attribute of a module

    def of(self, prefix: str) -> tuple[str, ...]:
        return _names_of(self._key, prefix)


@at_trace_time
def _names_of(key: str, prefix: str) -> tuple[str, ...]:
    lookups: Lookups = _live[key]
    return lookups.names.get(prefix, ())


class Facts:
    """Those of a description that was verified."""

    def __init__(self, by_path: dict[str, Any]) -> None:
        self.by_path, self._key = by_path, _key_for(self)
        self._objects = [fact for fact in by_path.values() if type(fact) not in _LITERALS]
        # Each path, and for a literal the place of its type and its value. Dynamo cannot take other constants.
        self.rows = tuple(
            (path, _LITERALS.index(type(fact)), fact) if type(fact) in _LITERALS else (path, None, None)
            for path, fact in by_path.items()
        )

    def difference(self, found: Mapping[str, Any]) -> str:
        """The first fact that is not the verified one, in words."""
        rows, objects = _rows(self._key), iter(self._objects)
        for path, kind, literal in rows:
            if path not in found:
                return f"{path} is missing"
            got = found[path]
            if not (_same(got, next(objects)) if kind is None else type(got) is _LITERALS[kind] and got == literal):
                return f"{path} is {shown(got)}, and the kernel was verified with {_shown_at(self._key, path)}"
        for path in found if len(found) > len(rows) else ():
            if path not in self.by_path:
                return f"it has {path}, and the kernel was verified without"
        return ""


def _same(got: Any, wanted: Any) -> bool:
    return bool(type(got) is type(wanted) and got == wanted) if isinstance(wanted, _BY_VALUE) else got is wanted


@at_trace_time
def _rows(key: str) -> tuple[tuple[str, int | None, Any], ...]:
    facts: Facts = _live[key]
    return facts.rows


@at_trace_time
def _shown_at(key: str, path: str) -> str:
    return shown(_live[key].by_path[path])
