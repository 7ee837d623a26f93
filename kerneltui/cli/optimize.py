"""kerneltui optimize"""

from typing import Any

import click

from kerneltui.cli.common import options
from kerneltui.cli.common.new_suite import create_and_start, suite_options
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import LanguageName, TargetName


@click.command("optimize")
@click.argument("workload")
@click.option("--name", default="", metavar="NAME", help="Of the suite. [default: the workload's]")
@click.option("--block", "blocks", multiple=True, metavar="CLASS_OR_PATH", help="Search this block. Repeat it.")
@options.demand_options
@options.timeout_option
@suite_options
def command(workload: str, blocks: tuple[str, ...], **flags: Any) -> None:
    """Make a model faster: profile it, search its hot blocks, and measure the gain.

    WORKLOAD is a file with get_model() and run(model), or a shipped name. The budgets are for all the blocks together,
    and --rounds is for each. Afterwards: kerneltui export NAME --as patch
    """
    from kerneltui.cli.doctor.quick import warn_or_fail
    from kerneltui.suite.create import create_from_workload
    from kerneltui.suite.recorded import NOT_ON_RAY

    if flags["ray"]:
        raise InputError(NOT_ON_RAY)

    def check(target: TargetName, language: LanguageName | None) -> None:
        warn_or_fail(target, language)
        click.echo(f"profiling {workload} on the {target} target…", err=True)

    create_and_start(lambda new: create_from_workload(workload, new, blocks, flags["gpus"], check), flags)
