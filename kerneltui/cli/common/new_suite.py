"""What `suite` and `optimize` share: their flags, and the way from those to a running suite."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import click

from kerneltui.cli.common import options

if TYPE_CHECKING:
    from kerneltui.cli.common.new_search import Create

suite_options = options.together(
    options.model_options,
    options.named_seed_option,
    click.option("--fresh/--no-fresh", default=None, help="Start from nothing, without the bank."),
    click.option("--hint", "hints", multiple=True, metavar="TEXT", help="An idea for round 0 of each search."),
    options.language_option,
    options.search_options,
    options.engine_options,
)


def create_and_start(create: "Create", flags: Mapping[str, Any]) -> NoReturn:
    from kerneltui.cli.common.new_search import created, engine_options, new_search
    from kerneltui.cli.common.suite_run import start

    engine = engine_options(flags)
    sys.exit(start(created(create, new_search(flags)), engine, flags["detach"], flags["as_json"]))
