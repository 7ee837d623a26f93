"""`kerneltui eval`: judge candidates without a search."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kerneltui.cli.common import options

if TYPE_CHECKING:
    from kerneltui.judge.interface import JudgeSpec


@click.command("eval")
@click.argument("problem", shell_complete=options.complete_problem)
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, required=True, type=click.Path())
@options.problem_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@click.option("--confirm", is_flag=True, help="Add a new best's steps: a longer timing, and compute-sanitizer.")
@click.option("--strongest", is_flag=True, help="Time PyTorch's other forms first: slow, but they are remembered.")
@click.option("--watch", is_flag=True, help="Judge again on each save, with a warm judge, until Ctrl-C.")
def command(
    problem: str, candidates: Sequence[str], as_json: bool, confirm: bool, strongest: bool, watch: bool, **flags: Any
) -> None:
    """Build, check and time candidates against PyTorch."""
    import asyncio

    from kerneltui.build.candidate import all_in_triton, load_candidate
    from kerneltui.build.languages.choice import choose_target_for
    from kerneltui.cli.common.eval_judge import EvalJudge
    from kerneltui.cli.common.eval_watch import keep_judging, saves_of, until_interrupted
    from kerneltui.problem.source import load_problem
    from kerneltui.records.config import DEMANDS, SearchConfig
    from kerneltui.records.errors import InputError
    from kerneltui.search.services import judge_spec
    from kerneltui.settings.file import load_settings

    settings = load_settings()
    chosen = settings.search | {name: value for name, value in flags.items() if value is not None}
    saves = saves_of(problem, candidates) if watch else None  # before anything is read, so that no save is missed
    in_triton = all_in_triton([Path(name) for name in candidates])
    target, why = choose_target_for("triton" if in_triton else None, chosen.get("target", "auto"))
    rules = {name: chosen[name] for name in (*DEMANDS, "timeout") if name in chosen}
    try:
        config = SearchConfig(target, **rules)
    except ValueError as error:
        raise InputError(str(error)) from None

    def read_spec() -> "JudgeSpec":
        loaded = load_problem(problem, flags["sets"], flags["also"], options.confirm_url, flags["ranges"])
        return judge_spec(loaded.problem, config, loaded.data_dir, settings)

    spec, sources = read_spec(), [(name, load_candidate(Path(name), target)) for name in candidates]
    click.echo(f"Target {target}: {why}", err=True)
    bench = EvalJudge(as_json, confirm, strongest)

    async def judge() -> None:
        try:
            await bench.open(spec)
            await bench.judge(sources)
            if saves:
                await keep_judging(bench, saves, read_spec)
        finally:
            await bench.close()

    asyncio.run(until_interrupted(judge()) if watch else judge())
    if not all((verdict := bench.verdicts.get(name)) and verdict.outcome == "correct" for name in candidates):
        raise SystemExit(1)
