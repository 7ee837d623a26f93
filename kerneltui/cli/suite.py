"""kerneltui suite"""

from typing import Any

import click

from kerneltui.cli.common import options
from kerneltui.cli.common.new_suite import create_and_start, suite_options


@click.command("suite")
@click.argument("problems", metavar="PROBLEM...", nargs=-1, required=True, shell_complete=options.complete_problem)
@click.option("--name", default="", metavar="NAME", help="Of the suite. [default: suite]")
@options.problem_options
@suite_options
def command(problems: tuple[str, ...], **flags: Any) -> None:
    """Search many problems on one budget, and score them.

    A PROBLEM is as for `run`, or a folder of them. The budgets are for all together, and --rounds is for each.
    """
    from kerneltui.cli.doctor.quick import warn_or_fail
    from kerneltui.suite.create import create_suite

    create_and_start(lambda new: create_suite(problems, new, options.confirm_url, warn_or_fail), flags)
