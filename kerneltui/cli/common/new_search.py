"""From the flags of `run`, `suite` and `optimize` to what they ask for."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

import msgspec

from kerneltui.cli.common import options
from kerneltui.cli.common.screen import in_foreground
from kerneltui.control.create import NO_MODEL, NewSearch
from kerneltui.control.models import PriceNeededError
from kerneltui.records.config import SearchConfig
from kerneltui.search.options import EngineOptions
from kerneltui.store.catalog import find_session

Create = Callable[[NewSearch], Coroutine[Any, Any, Path]]


def new_search(flags: Mapping[str, Any]) -> NewSearch:
    """A flag fills the field of its name, in a NewSearch or else in its settings."""
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    own = {name: value for name, value in given.items() if name in NewSearch.__struct_fields__}
    if own.get("models") == (NO_MODEL,):
        own["models"] = ()
    if origin := own.pop("origin", ""):
        session, _, branch = origin.rpartition(":") if ":" in origin else (origin, "", "")
        own |= {"origin": find_session(session or origin), "origin_branch": branch or None}
    config = {
        name: value for name, value in given.items() if name in SearchConfig.__struct_fields__ and name not in own
    }
    return NewSearch(**own, config=config, remote=bool(flags["ray"]))


def engine_options(flags: Mapping[str, Any]) -> EngineOptions:
    headless = in_foreground(flags["headless"], flags["detach"], flags["as_json"], flags["stage"])
    return EngineOptions(flags["gpus"], flags["ray"], stage=flags["stage"], headless=headless)


def created(create: Create, new: NewSearch) -> Path:
    """It asks for a price that a dollar budget lacks."""
    try:
        return asyncio.run(create(new))
    except PriceNeededError as error:
        return asyncio.run(create(msgspec.structs.replace(new, price=options.ask_price(error))))
