"""The part of `doctor` that is fast enough to precede every search."""

import click

from kerneltui.cli.doctor.machine import read_machine
from kerneltui.cli.doctor.rules import examine
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.hardware import LanguageName, TargetName


def quick_check(target: TargetName, language: LanguageName | None = None) -> list[str]:
    """Raises when a search cannot work here. Returns the warnings, but for the sandbox's: the judge gives that one."""
    needless = ("nvcc", "compiler") if language == "triton" else ()
    findings = [finding for finding in examine(read_machine(), target) if finding.check not in needless]
    if failures := [str(finding) for finding in findings if finding.status == "failed"]:
        raise KerneltuiError("\n".join(failures))
    return [str(finding) for finding in findings if finding.status == "warning" and finding.check != "sandbox"]


def warn_or_fail(target: TargetName, language: LanguageName | None = None) -> None:
    for warning in quick_check(target, language):
        click.echo(f"kerneltui: {warning}", err=True)
