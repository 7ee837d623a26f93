"""Creates a session from what the user asked for. No engine is started."""

import ast
import asyncio
import math
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kerneltui import __version__
from kerneltui.bank.blocks import description_of
from kerneltui.bank.entries import ProblemBank, read_bank
from kerneltui.bank.pruned import list_pruned
from kerneltui.bank.task import task_of
from kerneltui.build.candidate import all_in_triton, load_candidate
from kerneltui.build.languages.choice import choose_target_for
from kerneltui.control.commands import hint_refusal
from kerneltui.control.models import Price, check_models, require_prices, with_price
from kerneltui.llm.keys import scrub
from kerneltui.policy.pending import Stage
from kerneltui.problem.ranges import MAX_RANGES, read_ranges
from kerneltui.problem.source import load_problem
from kerneltui.records import events as ev
from kerneltui.records.base import Record
from kerneltui.records.candidate import Candidate
from kerneltui.records.config import SearchConfig
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import LanguageName, TargetName
from kerneltui.records.models import ModelSpec
from kerneltui.records.problem import Problem
from kerneltui.settings.file import how_to_set_a_model, load_settings
from kerneltui.settings.local_state import forget_local_state, keep_local_state, load_local_state, public
from kerneltui.store import catalog
from kerneltui.store.file import SessionFile

Check = Callable[[TargetName, LanguageName | None], None]  # of this machine. It raises if no search can run
NO_MODEL = "none"  # as a --model, it sets the settings' models aside


class NewSearch(Record):
    """What the user asked for. Whatever is left out comes from the settings."""

    problem: str = ""  # a shipped name, a path or a URL; empty with `origin`
    name: str = ""
    sets: tuple[str, ...] = ()
    also: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()
    models: tuple[str, ...] | None = None  # None: the configured ones; empty: the bank
    base_url: str | None = None
    price: Price | None = None
    config: dict[str, object] = {}  # fields of SearchConfig; target may be "auto"
    seeds: tuple[Path, ...] = ()
    hints: tuple[str, ...] = ()
    origin: Path | None = None  # a session whose problem this one takes
    origin_branch: str | None = None  # and whose branch it starts from; None is its best
    notify: str = ""
    stage: Stage | None = None  # the part of the work that this machine will do
    remote: bool = False  # the judges are on other machines


class ModelNeededError(InputError):
    """No model is set, and the bank has nothing to replay."""

    def __init__(self, message: str, other_flags: str = "") -> None:
        super().__init__(message)
        self.other_flags = other_flags  # the part of the message on what the bank has for other tasks


class Settled(Record):
    """What is the same for every search that one command starts."""

    config: SearchConfig
    target_reason: str
    models: tuple[ModelSpec, ...]  # with their commands
    rounds_given: bool


async def create_session(
    new: NewSearch, confirm: Callable[[str, str], bool] | None = None, check: Check | None = None
) -> Path:
    """Check all that can be checked for free, then write the session. `confirm` is asked about a URL's code."""
    inherited: dict[str, Any] = {}
    if new.origin:
        problem, data_dir, inherited, seeds = await _take_from(new)
    else:
        loaded = await asyncio.to_thread(load_problem, new.problem, new.sets, new.also, confirm, new.ranges)
        problem, data_dir, seeds = loaded.problem, str(loaded.data_dir or ""), []
    path = catalog.new_path(new.name or catalog.free_name(problem.name))
    settled = await settle(new, check, inherited)
    seeds = [] if settled.config.independent else seeds  # of another session it takes the problem alone
    seeds += [load_candidate(seed, settled.config.target) for seed in new.seeds]
    config = config_for(problem, new, settled, seeded=bool(seeds))
    await check_search(new, settled)
    await write_session(path, new, msgspec.structs.replace(settled, config=config), problem, data_dir, seeds)
    return path


async def settle(new: NewSearch, check: Check | None, inherited: dict[str, Any] | None = None) -> Settled:
    """The target, the models and the settings."""
    settings = load_settings()
    given = {key: value for key, value in new.config.items() if value is not None}
    choices: dict[str, Any] = settings.search | given
    if inherited:
        choices = settings.search | inherited | given | {"target": inherited["target"]}
    if choices.get("strategy") == "best-of-n" and "plateau" not in given:
        choices["plateau"] = 0  # attempts that gained nothing say nothing of the next, independent one
    if new.seeds and "language" not in given:  # they stay in their own
        choices["language"] = "triton" if all_in_triton(new.seeds) else None
    asked, language = choices.pop("target", "auto"), choices.get("language")
    target, why = await asyncio.to_thread(choose_target_for, language, asked, new.remote or new.stage == "write")
    why = f"as in {new.origin.stem}" if new.origin else why
    if check and not new.remote and new.stage != "write":
        check(target, language)
    models = with_price(settings.resolve(settings.model if new.models is None else new.models, new.base_url), new.price)
    try:
        config = SearchConfig(target, models=tuple(map(public, models))).changed(choices)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(str(error)) from None
    if config.independent and (new.seeds or new.origin_branch):
        raise InputError("best-of-n starts every attempt from nothing, so it takes no kernel to start from")
    if config.independent and not models and new.stage is None:
        raise ModelNeededError(f"best-of-n needs a model, because it leaves out the bank. {how_to_set_a_model()}")
    return Settled(config, why, models, rounds_given="rounds" in choices)


def config_for(problem: Problem, new: NewSearch, settled: Settled, seeded: bool = False) -> SearchConfig:
    """With no model, the rounds are those that the bank needs. Raises ModelNeededError if there is nothing to judge."""
    replay = not settled.models and new.stage is None
    return _for_bank(problem, settled.config, settled.rounds_given, seeded) if replay else settled.config


async def check_search(new: NewSearch, settled: Settled) -> None:
    """Its hints, and whether its models can be paid for and reached."""
    if refused := next(filter(None, map(hint_refusal, new.hints)), None):
        raise InputError(refused)
    require_prices(settled.models, settled.config.max_usd)
    if new.stage != "judge":
        await check_models(settled.models)


async def write_session(
    path: Path, new: NewSearch, settled: Settled, problem: Problem, data_dir: str, seeds: Sequence[Candidate] = ()
) -> str:
    """Returns its id."""
    created = ev.SessionCreated(problem, settled.config, settled.target_reason, __version__, secrets.token_hex(8))
    try:
        keep_local_state(created.id, settled.models, data_dir, new.notify)
        file = await SessionFile.create(path, created)
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}. KERNELTUI_HOME chooses another folder") from None
    async with file:
        submitted = [ev.Submitted(await file.put_candidate(seed), seed=True) for seed in seeds]
        await file.append(*submitted, *(ev.Hinted(scrub(hint)) for hint in new.hints))
    return created.id


async def _take_from(new: NewSearch) -> tuple[Problem, str, dict[str, Any], list[Candidate]]:
    assert new.origin
    if new.problem or new.sets or new.also:
        raise InputError("--from takes the problem and its sizes from that session, so only --range can change them")
    async with await SessionFile.open(new.origin, writable=False) as file:
        session = await file.load()
        seeds = []
        if branch_id := new.origin_branch or session.best:
            if not (branch := session.branches.get(branch_id)) or not branch.source:
                raise InputError(f"{file.name} has no branch {branch_id} with a source to start from")
            if branch.pruned:
                raise InputError(f"{branch_id} of {file.name} is pruned, so no search starts from it")
            seeds.append(await file.candidate(branch.source))
        await list_pruned(file, session, session.cuts)
    if new.config.get("target") not in (None, "auto", session.config.target):
        raise InputError(f"{file.name} holds {session.config.target} kernels, so the target cannot be another")
    config, data_dir = session.config, load_local_state(session.id).data_dir
    if description_of(session.problem) and not data_dir and new.stage != "write":
        raise InputError(
            f"{file.name} is a block of a model, and its recorded tensors are not on this machine. "
            f"Search it from its workload: kerneltui optimize WORKLOAD --block {session.problem.name}"
        )
    inherited = inherited_demands(config)
    inherited["language"] = ("triton" if seeds[0].in_triton else None) if seeds else config.language
    return with_ranges(session.problem, new.ranges), data_dir, inherited, seeds


def inherited_demands(config: SearchConfig) -> dict[str, Any]:
    """What `--from` takes over, ahead of the settings."""
    chosen = {"precision": config.precision != "auto", "max_error": config.max_error, "frozen": config.frozen}
    return {key: getattr(config, key) for key in ("target", "backward", *filter(chosen.get, chosen))}


def with_ranges(problem: Problem, flags: tuple[str, ...]) -> Problem:
    """A range replaces what the session had for that size, be it one value or another range."""
    if not flags:
        return problem
    asked, highs = read_ranges(ast.parse(problem.source), flags, {})
    if len(ranges := problem.ranges | {name: asked[name] for name in highs}) > MAX_RANGES:
        raise InputError(f"{len(ranges)} sizes would have a range, and the limit is {MAX_RANGES}")
    return msgspec.structs.replace(problem, ranges=ranges, sizes=problem.sizes | highs)


def _for_bank(problem: Problem, config: SearchConfig, rounds_given: bool, seeded: bool) -> SearchConfig:
    """With no model, the search runs to the end of the bank unless a number of rounds is given."""
    task = task_of(problem, config)
    whole = ProblemBank() if config.fresh else read_bank(problem, config.target)
    bank = whole.offered_for(task)
    if not bank.entries and seeded:
        return config
    if not bank.entries:
        lack = "--fresh leaves out the bank" if config.fresh else f"the bank has no {config.target} kernels for it"
        lack += f" ({task.words})" if task.words and not config.fresh else ""
        flags = ", or with ".join(dict.fromkeys(task.flags_for(other) for other, _ in whole.by_task()))
        others = flags and f". It has some that you get with {flags}"
        raise ModelNeededError(f"{problem.name} needs a model, because {lack}{others}. {how_to_set_a_model()}", others)
    depth = 1 + max(len(bank.ancestors(name)) for name in bank.entries)
    return config if rounds_given else config.changed({"rounds": _bank_rounds(bank, config, depth)})


def _bank_rounds(bank: ProblemBank, config: SearchConfig, depth: int) -> int:
    levels = [len(bank.ancestors(name)) for name in bank.entries]
    return sum(math.ceil(levels.count(level) / min(config.ideas, config.beam)) for level in range(depth))


async def discard_if_unmeasured(path: Path) -> None:
    """A search that failed before its problem was measured holds nothing, so its name is set free."""
    async with await SessionFile.open(path) as file:
        session = await file.load()
    if not session.baseline:
        catalog.delete(path)
        forget_local_state(session.id)
