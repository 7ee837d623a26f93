"""The command line. Each command lives in the file of its name, which loads only when it is needed."""

import builtins
import importlib
from typing import Any

import click

from kerneltui import __version__
from kerneltui.records.errors import KerneltuiError

COMMANDS = (
    "run", "optimize", "suite", "attach", "resume", "steer", "rejudge", "eval", "list", "show", "plot", "problems",
    "doctor", "new", "profile", "export", "bank",
)  # fmt: skip


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> builtins.list[str]:  # the `list` command shadows the name
        return [*COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KerneltuiError as error:
            click.echo(f"kerneltui: {error}", err=True)
            ctx.exit(error.exit_status)


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kerneltui")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Watch and steer a language model's search for kernels that beat PyTorch.

    With no command, open the home screen. For a first search: kerneltui run softmax
    """
    if ctx.invoked_subcommand is None:
        from kerneltui.cli.common.screen import watch

        watch(None)


def main() -> None:
    cli(prog_name="kerneltui")
