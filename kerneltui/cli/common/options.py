"""Options that several commands share. One that is not given is None, so that the settings decide."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from kerneltui.cli.common.text import printable
from kerneltui.records.hardware import LanguageName, TargetName

F = TypeVar("F", bound=Callable[..., Any])
COUNT = click.IntRange(min=1)
ANY_COUNT = click.IntRange(min=0)
TARGET = click.Choice(["auto", *get_args(TargetName)])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _number(text: str, least: str = "above 0") -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (value == 0 and least == "above 0"):
        raise click.BadParameter(f"{text!r} is not a number {least}")
    return value


def _positive(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    return None if text is None else _number(text)


def _gate(ctx: click.Context, param: click.Parameter, text: str | None) -> float | str | None:
    return text if text in (None, "wait", "auto") else _number(str(text), "of seconds, or wait")


def parse_price(text: str) -> tuple[float, float]:
    if len(parts := text.split(",")) != 2:
        raise click.BadParameter(f"{text!r} is not two prices, such as 3,15")
    return _number(parts[0], "of dollars"), _number(parts[1], "of dollars")


def ask_price(needed: Exception) -> tuple[float, float]:
    """Ask at a terminal. Anywhere else, the error stands."""
    if not sys.stdin.isatty():
        raise needed
    click.echo(f"{needed}.", err=True)
    price: tuple[float, float] = click.prompt("Price, as IN,OUT", value_proc=parse_price, err=True)
    return price


def _gpus(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() for part in parts):
        raise click.BadParameter(f"{text!r} is not a list of card numbers, such as 0,1")
    return tuple(dict.fromkeys(map(int, parts)))


def complete_session(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    from kerneltui.store.catalog import all_paths

    return list(dict.fromkeys(path.stem for path in all_paths() if path.stem.startswith(start)))


def complete_problem(ctx: click.Context, param: click.Parameter, start: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from kerneltui.problem.source import shipped_problems

    return [name for name in shipped_problems() if name.startswith(start)] or [CompletionItem(start, type="file")]


def confirm_url(url: str, source: str) -> bool:
    """Show a downloaded problem, and ask before it may run."""
    click.echo(f"{url} holds this code, which will run on this machine:\n\n{printable(source)}", err=True)
    return click.confirm("Run it?", err=True)


range_option = click.option(
    "--range", "ranges", multiple=True, metavar="NAME=LOW..HIGH", help="A size that must be right throughout."
)
backward_option = click.option("--backward/--no-backward", default=None, help="Forward and backward, in training mode.")

named_seed_option = click.option(
    "--seed", "seeds", multiple=True, type=Path, metavar="[NAME=]CANDIDATE", help="Your own kernel, to compare with."
)

language_option = click.option(
    "--language", type=click.Choice(get_args(LanguageName)), help="To write in. [default: the seed's, or the target's]"
)

timeout_option = click.option(
    "--timeout", callback=_positive, metavar="SECONDS", help="To run one branch. [default: 60]"
)

# Passes target, precision, max_error and frozen.
demand_options = together(
    click.option("--target", type=TARGET, help="Where kernels run. [default: auto]"),
    click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "tf32", "bf16"]),
        help="The grade to demand. [default: auto, PyTorch's own]",
    ),
    click.option(
        "--max-error", callback=_positive, metavar="X", help="Demand a tighter relative error than the grade's."
    ),
    click.option(
        "--frozen/--no-frozen", default=None, help="The weights never change, so a kernel may pack them once."
    ),
)

# Passes those, and backward, sets, also, ranges and timeout.
problem_options = together(
    demand_options,
    backward_option,
    click.option("--set", "sets", multiple=True, metavar="NAME=VALUE", help="Override a size of the problem."),
    click.option("--also", multiple=True, metavar="NAME=VALUE", help="Another shape that must be right too."),
    range_option,
    timeout_option,
)

model_options = together(
    click.option(
        "--model",
        "models",
        multiple=True,
        metavar="MODEL",
        help="A profile, an endpoint's model, or [LABEL=]cmd:COMMAND. Repeat it to share the search.",
    ),
    click.option("--base-url", metavar="URL", help="An OpenAI-compatible endpoint. The key comes from OPENAI_API_KEY."),
    click.option(
        "--price",
        callback=lambda ctx, param, text: text and parse_price(text),
        metavar="IN,OUT",
        help="Dollars a million tokens, for models with no known price.",
    ),
)

# Each passes a field of SearchConfig under its own name.
search_options = together(
    click.option(
        "--strategy",
        type=click.Choice(["search", "best-of-n"]),
        help="best-of-n is the control: independent first attempts, repaired and tuned. [default: search]",
    ),
    click.option("--rounds", type=COUNT, metavar="N", help="In all, round 0 included. [default: 5]"),
    click.option("--ideas", type=COUNT, metavar="N", help="Ideas a round. [default: 4]"),
    click.option("--branches", type=COUNT, metavar="N", help="Branches an idea. [default: 2]"),
    click.option("--beam", type=COUNT, metavar="N", help="Seeds a round. [default: 3]"),
    click.option(
        "--repairs", type=ANY_COUNT, metavar="N", help="Times that a failed branch is sent back. [default: 2]"
    ),
    click.option("--tune", type=ANY_COUNT, metavar="N", help="`// tune:` settings to try a round. [default: 8]"),
    click.option("--gate", callback=_gate, metavar="SECONDS|wait", help="Between rounds. [default: 30 when watched]"),
    click.option(
        "--hold-ideas/--no-hold-ideas", default=None, help="Wait after ideas arrive, before code is paid for."
    ),
    click.option("--max-tokens", type=COUNT, metavar="N", help="Never spend more tokens than this."),
    click.option("--max-usd", callback=_positive, metavar="X", help="Never spend more dollars than this."),
    click.option("--max-minutes", callback=_positive, metavar="N", help="Stop after this much running time."),
    click.option(
        "--plateau", type=ANY_COUNT, metavar="N", help="Stop after N rounds with no gain; 0 never. [default: 5]"
    ),
    click.option(
        "--near-limit",
        type=float,
        metavar="SHARE",
        help="Stop at this share of the hardware limit; 0 never. [default: 0]",
    ),
)

data_option = click.option(
    "--data", type=click.Path(exists=True, file_okay=False, resolve_path=True), help="The problem's files."
)

judge_options = together(
    click.option("--gpus", callback=_gpus, metavar="0,1", help="Run a judge on each. [default: an idle card]"),
    click.option("--ray", metavar="ADDRESS", help="Put the judges on a Ray cluster."),
    click.option("--trust", is_flag=True, help="Run the code of someone else's session without asking."),
    click.option("--json", "as_json", is_flag=True, help="Print the progress as one JSON object a line."),
)

engine_options = together(
    judge_options,
    click.option("--notify", metavar="COMMAND", help="Run this when the search ends or needs you."),
    click.option("--headless", is_flag=True, help="Engine in the foreground, progress lines, no gate unless asked."),
    click.option("--detach", is_flag=True, help="Start the engine in the background, print the name, and exit."),
    click.option(
        "--stage",
        type=click.Choice(["write", "judge"]),
        help="Do only the pending model work, or only the pending GPU work, and exit.",
    ),
)
