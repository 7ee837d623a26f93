"""`kerneltui profile`: where a workload's time goes, block by block."""

import json
import math
import shlex
import shutil
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerneltui.cli.common import options
from kerneltui.cli.common.text import line, table_lines

if TYPE_CHECKING:
    from kerneltui.hardware.targets import AskedTarget
    from kerneltui.workload.blocks import Block, Profile

_LEAST_SHARE = 0.01  # that gets a row
_HEADER = ("block", "share", "modules", "calls", "launches", "ms", "host ms", "floor ms", "most gain", "shapes")
_OPTIONAL = ("shapes", "host ms", "calls", "floor ms", "launches")  # in the order in which a narrow terminal loses them


@click.command("profile")
@click.argument("workload", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every block.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FOLDER", help="Where the blocks' problems go.")
@click.option("--target", type=options.TARGET, help="Where the model runs. Default: cuda if it works here.")
def command(workload: str, as_json: bool, out: Path | None, target: "AskedTarget | None") -> None:
    """Show where a model's time goes, and write each block as a problem.

    WORKLOAD is a Python file with get_model() and run(model), or a shipped name such as tiny_mlp.
    """
    import asyncio

    import msgspec

    from kerneltui import paths
    from kerneltui.hardware.targets import choose_target
    from kerneltui.settings.file import load_settings
    from kerneltui.workload.profile import profile
    from kerneltui.workload.source import load_workload

    loaded = load_workload(workload)
    chosen, why = choose_target(target or load_settings().search.get("target", "auto"))
    click.echo(f"Target {chosen}: {why}", err=True)
    # Many a workload is called work.py, and a search goes on reading the recorded files of its own.
    out = out or paths.home() / "profiles" / f"{loaded.name}-{zlib.crc32(bytes(loaded.path)):08x}"
    found = asyncio.run(profile(loaded, out, chosen))
    if as_json:
        blocks = [msgspec.structs.asdict(block) for block in found.blocks]
        blocks = [{"class" if key == "class_name" else key: value for key, value in one.items()} for one in blocks]
        click.echo(json.dumps({"total_ms": found.total_ms, "blocks": blocks}))
    else:
        _print(found, out, workload)
    if found.uncheckable:
        click.echo(f"\n`optimize` could not check a patch: {line(found.uncheckable, 300)}", err=True)


def _print(found: "Profile", out: Path, workload: str) -> None:
    from kerneltui.suite.choice import LEAST_GAIN, choose_blocks

    shown = [block for block in found.blocks if block.share >= _LEAST_SHARE] or found.blocks[:1]
    click.echo(f"One run takes {found.total_ms:.4g} ms. Blocks nest, so their shares overlap.\n")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    click.echo("\n".join(fitted_table(list(map(_row, shown)), width)))
    if hidden := len(found.blocks) - len(shown):
        click.echo(f"and {hidden} below {_LEAST_SHARE:.0%}, which --json lists")
    for title, note in (
        ("Not cut out:", _reason),
        ("Cut out, but a patch could not use it:", _unpatchable),
        ("Cut out for some of its sizes only:", _unserved),
    ):
        if notes := [block for block in shown if note(block)]:
            click.echo(f"\n{title}")
        for words in dict.fromkeys(map(note, notes)):
            click.echo(f"  {', '.join(block.name for block in notes if note(block) == words)}: {words}")
    reasons = choose_blocks(found.blocks, {block.name: block.reason for block in found.blocks if block.reason})
    if any(block.problem for block in found.blocks):
        click.echo(f"\nEach block's problem is in {line(str(out))}")
    if chosen := [block for block in found.blocks if not reasons[block.name]]:
        command = f"kerneltui run {shlex.quote(str(out / chosen[0].name))}{' --backward' * chosen[0].backward}"
        click.echo(f"The hot blocks:  {', '.join(block.name for block in chosen)}")
        click.echo(f"To search them:  kerneltui optimize {line(shlex.quote(workload))} --model MODEL")
        click.echo(f"To search one:   {line(command)}")
    else:
        click.echo(f"No block that a patch could use can save {LEAST_GAIN:.0%} of the run.")


def _reason(block: "Block") -> str:
    return line(block.reason or "", 300)


def _unpatchable(block: "Block") -> str:
    return line(block.unpatchable, 300)


def _unserved(block: "Block") -> str:
    return f"{block.unserved} of {block.calls} calls would stay with PyTorch" * bool(block.unserved)


def fitted_table(rows: Sequence[Sequence[object]], width: float) -> list[str]:
    """Without the columns that would make its lines wrap."""
    for count in range(len(_OPTIONAL) + 1):
        kept = [place for place, name in enumerate(_HEADER) if name not in _OPTIONAL[:count]]
        lines = table_lines([_HEADER[place] for place in kept], [[row[place] for place in kept] for row in rows])
        if max(map(len, lines)) <= width:
            break
    return lines


def _row(block: "Block") -> tuple[object, ...]:
    times = (f"{ms:.4g}" for ms in (block.time_ms, block.host_ms, block.floor_ms))
    shapes = line(block.shapes[0] + ", …" * (len(block.shapes) > 1), 43)
    counts = len(block.modules), block.calls, block.launches
    return block.name, f"{block.share:.1%}", *counts, *times, f"{block.most_gain:.2f}×", shapes
