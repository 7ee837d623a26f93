"""Ranges, the backward pass and PyTorch's other forms, in a search, its prompts and the bank."""

import pytest
from msgspec.structs import replace

from kerneltui.bank.entries import read_bank, similar_entries
from kerneltui.bank.task import KernelTask
from kerneltui.control.create import NewSearch, create_session
from kerneltui.control.engine_process import run_engine
from kerneltui.control.rejudge_bank import judge_bank
from kerneltui.judge.interface import JudgeLostError
from kerneltui.problem.points import timed_points
from kerneltui.problem.source import load_problem
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Rival
from kerneltui.records.verdict import SizeTiming
from kerneltui.search.options import EngineOptions
from tests.search.kit import CPU, Doubles, Search, code, correct

RANGED = {"ranges": ("size=1..4",)}


class Sized(Doubles):
    """It honours ranges and the backward pass."""

    async def start(self):
        self.sizes = tuple(timed_points(self.spec.problem.ranges))
        gradients = ("input 0",) * self.spec.backward
        return replace(
            await super().start(),
            timed_sizes=self.sizes,
            sizes=self.spec.problem.sizes,
            gradients=gradients,
            sizes_ms=tuple(at["size"] / 8 for at in self.sizes),
        )

    async def judge(self, build, confirm=False):
        shapes = tuple(SizeTiming(sizes, correct(sizes["size"]).timing) for sizes in self.sizes)
        other = replace(correct(50).timing, inputs="normal values")
        peaks = {"peak_bytes": 2048, "reference_peak_bytes": 4096} if self.spec.backward else {}
        return replace(await super().judge(build, confirm), shapes=shapes, other_timing=other, **peaks)


async def test_prompts_give_the_ranges_the_backward_pass_and_the_strongest(new, endpoint):
    await (await new(doubles=Sized(), ideas=1, backward=True, new=RANGED)).run()
    system, ideas = (message["content"] for message in endpoint.requests[-2].body["messages"])
    for words in (
        "size from 1 to 4",
        "timed at: size=1; ",
        "PyTorch eager takes 0.125, ",
        "torch.autograd.Function",
        "those of: input 0.",
        "training",
    ):
        assert words in system
    assert not any(words in system for words in ("Only these shapes", "size = 4.", "eval mode", "{%"))
    assert "At size=4: 0.25 ms, 320% of the strongest, 400% of eager." in ideas
    assert "Peak memory 2 KiB, eager's 4 KiB." in ideas
    assert "The strongest PyTorch is torch.compile, at 0.8 ms." in ideas
    history = ideas.partition("# Tried so far")[2]
    assert "on the problem's inputs (0.02 ms, 5000% on normal values)" in history and "smallest first: 100% " in history


async def test_only_the_missing_forms_are_timed_later(new):
    class Lost(Doubles):
        async def rivals(self, known=()):
            yield Rival("SDPA math", 2.0, eager_ms=1.0)
            raise JudgeLostError("the judge was lost")

    search = await new(doubles=Lost(), rounds=1, ideas=1)
    assert (await search.run()).strongest.final is False
    later = Doubles()
    for _ in range(2):
        await run_engine(search.path, EngineOptions(headless=True, rejudge=()), later)
    session = await search.session()
    assert (session.state, session.strongest.name, session.strongest.final) == ("done", "torch.compile", True)
    assert (later.starts, later.known, later.judged) == (1, ["SDPA math"], [])


async def test_the_bank_keeps_tasks_apart_and_judges_each_as_it_was_found(new, author, problem, monkeypatch):
    author.write = lambda prompt: code("speed: 2")
    for asked in ({"new": RANGED}, {"backward": True}, {"frozen": True}):
        session = await (await new(doubles=Sized(), rounds=1, ideas=1, **asked)).run()
        assert not session.bank.entries
    tasks = [KernelTask(backward=True), KernelTask(frozen=True), KernelTask({"size": (1, 4)})]
    bank = read_bank(session.problem, "cpu")
    assert [task for task, _ in bank.by_task()] == tasks and not bank.skipped
    assert [len(bank.offered_for(task).entries) for task in (*tasks, KernelTask(), KernelTask({"size": (1, 8)}))] == [
        1,
        1,
        1,
        0,
        0,
    ]
    with pytest.raises(InputError, match=r"no cpu kernels for it \(size=1\.\.8\)"):
        await new(models=(), new={"ranges": ("size=1..8",)})
    [(name, _)] = similar_entries(session.problem, KernelTask({"size": (1, 4)}, backward=True), CPU)
    assert name == "twice (size=1..4, forward only)"

    monkeypatch.setattr("kerneltui.control.rejudge_bank.Services", lambda: doubles)
    doubles, specs = Sized(), []
    monkeypatch.setattr(doubles, "judges", lambda spec, *_: specs.append(spec) or Doubles.judges(doubles, spec, *_))
    groups = await judge_bank([load_problem(str(problem))], "cpu", 1, None, print, {})
    assert [KernelTask(spec.problem.ranges, spec.backward, spec.frozen) for spec in specs] == tasks
    assert [group[0].as_json()["speedup_strongest"] for group in groups] == [pytest.approx(1.6)] * 3


def test_a_plain_entry_is_a_start_for_every_task_but_the_backward_pass():
    asked = (KernelTask({"rows": (1, 8)}), KernelTask(frozen=True), KernelTask(backward=True))
    assert [KernelTask().serves(task) for task in asked] == [True, True, False]


async def test_a_search_from_another_keeps_its_task_and_can_widen_it(new):
    first = await new(backward=True, new={"sets": ("size=9",)})
    path = await create_session(NewSearch(origin=first.path, ranges=("size=2..64",), stage="judge"))
    session = await Search(path, None).session()
    assert (session.config.backward, session.problem.ranges, session.problem.sizes) == (
        True,
        {"size": (2, 64)},
        {"size": "64"},
    )
    with pytest.raises(InputError, match="exclude each other"):
        await create_session(NewSearch(origin=first.path, config={"frozen": True}, stage="judge"))
