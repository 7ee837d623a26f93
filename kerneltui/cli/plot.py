"""kerneltui plot"""

import json
from pathlib import Path

import click

from kerneltui.cli.common.options import complete_session
from kerneltui.records.errors import InputError


@click.command("plot")
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=complete_session)
@click.option(
    "--against",
    type=click.Choice(["strongest", "eager"]),
    help="What speedups are over. [default: the strongest PyTorch, once all its forms are timed]",
)
@click.option("--out", type=Path, metavar="FILE.svg", help="Also write the plot to this file.")
@click.option("--force", is_flag=True, help="Overwrite that file.")
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def command(names: tuple[str, ...], against: str | None, out: Path | None, force: bool, as_json: bool) -> None:
    """Plot the best speedup against tokens, for sessions or suites side by side.

    The first is compared with each of the others at equal tokens. Suites get a plot of fast_p too.
    """
    import asyncio

    from kerneltui.cli.common.comparison import read_comparison
    from kerneltui.export.plot import as_svg
    from kerneltui.export.request import ExportFiles
    from kerneltui.export.writing import check_free, write

    if out and out.suffix.lower() != ".svg":
        raise InputError(f"the plot is an SVG file, so --out cannot be {out}: end the name with .svg")
    comparison = asyncio.run(read_comparison(names, against))
    if out:
        made = ExportFiles(out.expanduser(), {out.expanduser(): as_svg(comparison.plots())})
        try:
            check_free(made, (), force)
            write(made)
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from None
    click.echo(json.dumps(comparison.as_json()) if as_json else "\n".join(comparison.lines()))
