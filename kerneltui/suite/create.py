"""Creates a suite and its sessions, from problems or from a workload. No engine is started."""

import asyncio
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from kerneltui import __version__, paths
from kerneltui.build.languages import TRITON
from kerneltui.build.languages.choice import require
from kerneltui.control.create import (
    Check,
    ModelNeededError,
    NewSearch,
    Settled,
    check_search,
    config_for,
    settle,
    write_session,
)
from kerneltui.control.own_kernels import OwnKernels, own_kernels
from kerneltui.problem.source import load_problem
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from kerneltui.records.suite import Member, SuiteCreated
from kerneltui.settings.file import how_to_set_a_model
from kerneltui.settings.local_state import forget_local_state, keep_local_state
from kerneltui.store import catalog
from kerneltui.store.suites import SuiteFile, session_path
from kerneltui.suite import recorded
from kerneltui.suite.choice import choose_blocks, named_blocks
from kerneltui.suite.problems import Given, read_problems
from kerneltui.text import scrub
from kerneltui.workload.blocks import Block
from kerneltui.workload.source import load_workload

_NO_MODEL = "no model is set, and no kernel comes from the bank"


class _Draft:
    """A suite whose file is not yet written."""

    def __init__(self, path: Path, new: NewSearch, settled: Settled) -> None:
        self.path, self.new, self.settled, self.id = path, new, settled, secrets.token_hex(8)
        self.members: list[Member] = []
        self.own: OwnKernels = {}

    def take_seeds(self, names: Sequence[str], searched: Sequence[str] = ()) -> None:
        self.own = own_kernels(self.new.seeds, names, self.settled.config.target, searched)

    def settled_for(self, name: str, problem: Problem, backward: bool) -> Settled:
        """Raises InputError if the problem cannot be searched. The time budget is the suite's alone."""
        if backward and self.settled.config.frozen:
            raise InputError("it runs in training, which changes the weights, and --frozen says that they never do")
        settled = replace(self.settled, config=replace(self.settled.config, backward=backward, max_minutes=None))
        if name in self.own and "language" not in self.new.config:  # its seeds stay in their own
            if in_triton := all(seed.in_triton for seed in self.own[name].values()):
                require(TRITON, settled.config.target)
            settled = replace(settled, config=replace(settled.config, language="triton" if in_triton else None))
        try:
            return replace(settled, config=config_for(problem, self.new, settled, name in self.own))
        except ModelNeededError as error:
            raise InputError(_NO_MODEL + error.other_flags) from None

    async def add(self, member: Member, problem: Problem, data_dir: str, settled: Settled) -> None:
        member = replace(member, session=catalog.free_name(f"{self.path.stem}.{member.name}", hide_shipped=True))
        seeds = list(self.own.get(member.name, {}).values())
        session_id = await write_session(session_path(self.path, member), self.new, settled, problem, data_dir, seeds)
        self.members.append(replace(member, session_id=session_id))

    async def finish(self, workload: Problem | None = None, total_ms: float | None = None, data_dir: str = "") -> None:
        keep_local_state(self.id, self.settled.models, data_dir, self.new.notify)
        created = SuiteCreated(self.id, self.settled.config, tuple(self.members), workload, total_ms, __version__)
        await SuiteFile.create(self.path, created)

    def discard(self) -> None:
        for member in (member for member in self.members if member.session):
            catalog.delete(session_path(self.path, member))
            forget_local_state(member.session_id)
        shutil.rmtree(recorded.recorded_folder(self.id), ignore_errors=True)
        forget_local_state(self.id)


@asynccontextmanager
async def _drafted(new: NewSearch, default_name: str, check: Check | None) -> AsyncIterator[_Draft]:
    """What can be checked for free comes first. A failure leaves nothing behind."""
    path = catalog.new_path(new.name or catalog.free_name(default_name), suffix=paths.SUITE_SUFFIX)
    settled = await settle(new, check)
    await check_search(new, settled)
    draft = _Draft(path, new, settled)
    try:
        yield draft
    except BaseException as error:
        draft.discard()
        if isinstance(error, OSError):
            raise InputError(f"cannot create {path}: {error.strerror}. KERNELTUI_HOME chooses another folder") from None
        raise


async def create_suite(
    specs: Sequence[str], new: NewSearch, confirm: Callable[[str, str], bool] | None = None, check: Check | None = None
) -> Path:
    """A problem that is refused is a member with no session."""
    async with _drafted(new, "suite", check) as draft:
        named: dict[str, Given] = {}
        for given in await asyncio.to_thread(read_problems, specs, new, confirm):
            named[catalog.name_apart(given.name, named, "problem")] = given
        draft.take_seeds(list(named))
        for name, given in named.items():
            member, backward = Member(name, reason=given.refusal), draft.settled.config.backward
            try:
                settled = given.loaded and draft.settled_for(name, given.loaded.problem, backward)
            except InputError as error:
                member, settled = replace(member, reason=scrub(str(error))), None
            if given.loaded and settled:
                await draft.add(member, *given.loaded, settled)
            else:
                draft.members.append(member)
        _require_a_search(draft.members, "problem")
        await draft.finish()
    return draft.path


def _require_a_search(members: Sequence[Member], noun: str) -> None:
    if not any(member.session for member in members):
        lines = [f"\n  {member.name}: {member.reason}" for member in members[:10]]
        lines += [f"\n{how_to_set_a_model()}"] if any(_NO_MODEL in member.reason for member in members) else []
        raise InputError(f"no {noun} can be searched{':' * bool(lines)}{''.join(lines)}")


async def create_from_workload(
    spec: str, new: NewSearch, blocks: Sequence[str] = (), gpus: Sequence[int] = (), check: Check | None = None
) -> Path:
    """Profile the workload here, and give each chosen block a session. `blocks` overrules the choice."""
    if new.stage == "write":
        raise InputError("the profile needs the device, so a split suite starts there, with --stage judge")
    workload = load_workload(spec)
    kept = recorded.stored(workload)
    async with _drafted(new, workload.name, check) as draft:
        with recorded.claimed(draft.id):
            target = draft.settled.config.target
            async with recorded.profiled(workload, draft.id, target, gpus, blocks) as (found, folder):
                if found.uncheckable:
                    raise InputError(f"no patch could be checked in this workload: {found.uncheckable}")
                await _add_blocks(draft, found.blocks, folder, blocks)
            await draft.finish(kept, found.total_ms, str(workload.path.parent))
    return draft.path


async def _add_blocks(draft: _Draft, blocks: Sequence[Block], folder: Path, names: Sequence[str]) -> None:
    def choose(unfit: Mapping[str, str]) -> dict[str, str]:
        return named_blocks(blocks, unfit, names) if names else choose_blocks(blocks, unfit)

    hoped = choose({block.name: block.reason or "it cannot be cut out" for block in blocks if not block.problem})
    draft.take_seeds(list(hoped), [name for name, reason in hoped.items() if not reason])
    fit, unfit = await asyncio.to_thread(_searchable, blocks, draft)
    reasons = choose(unfit)
    if unused := next((name for name in draft.own if reasons[name]), None):
        raise InputError(f"--seed is for {unused}, which is not searched: {reasons[unused]}. --block chooses blocks")
    for block in blocks:
        if (member := _member(block, reasons[block.name])).reason:
            draft.members.append(member)
        else:
            problem, settled = fit[block.name]
            await draft.add(member, problem, str(recorded.keep(folder, draft.id, block.name)), settled)
    _require_a_search(draft.members, "block")


def _searchable(blocks: Sequence[Block], draft: _Draft) -> tuple[dict[str, tuple[Problem, Settled]], dict[str, str]]:
    """The search that each block would get, and why the others can have none."""
    fit, unfit = {}, {}
    for block in blocks:
        try:
            if not block.problem:
                raise InputError(block.reason or "it cannot be cut out")
            problem = load_problem(block.problem).problem
            fit[block.name] = problem, draft.settled_for(block.name, problem, block.backward)
        except InputError as error:
            unfit[block.name] = scrub(str(error))
    return fit, unfit


def _member(block: Block, reason: str) -> Member:
    return Member(
        name=block.name,
        reason=reason,
        share=block.share,
        most_gain=block.most_gain if block.floor_ms else None,
        class_name=block.class_name,
        modules=block.modules,
        phase=block.phase,
    )
