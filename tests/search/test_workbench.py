"""The user's own kernel, and no model."""

import math

import pytest

from kerneltui.build.candidate import save_candidate
from kerneltui.control.create import ModelNeededError
from kerneltui.control.resume import set_models
from kerneltui.hardware.targets import TARGETS
from kerneltui.policy.workbench import patience
from kerneltui.records import events as ev
from kerneltui.records.candidate import Candidate
from kerneltui.records.config import SearchConfig
from kerneltui.records.errors import InputError
from kerneltui.search import evaluation
from kerneltui.store.file import SessionFile
from tests.search.kit import KERNEL, MODEL


@pytest.fixture
def bench(new, tmp_path):
    def create(comment, **config):
        save_candidate(Candidate(MODEL, f"// {comment}\n{KERNEL}"), tmp_path / "mine", "cpu")
        return new(models=(), new={"seeds": (tmp_path / "mine",)}, **config)

    return create


@pytest.mark.parametrize("fresh", [False, True])
async def test_a_script_gets_its_kernel_judged_and_tuned_and_does_not_wait(bench, fresh):
    session = await (await bench("tune: TILE = 1, 2, 4", fresh=fresh)).run()
    assert (session.state, session.reason) == ("done", "your kernels are judged")
    assert [branch.kind for branch in session.branches.values()] == ["seed", "tune", "tune"]
    assert session.branches[session.best].source.tune == {"TILE": "4"}


async def test_on_a_card_the_fastest_setting_is_profiled(bench, monkeypatch):
    search = await bench("tune: TILE = 1, 2")
    monkeypatch.setattr(evaluation, "TARGETS", {"cpu": TARGETS["cuda"]})
    session = await search.run()
    assert [branch.counters for branch in session.branches.values()] == [None, {"DRAM throughput": "41%"}]


async def test_it_waits_after_a_wrong_kernel_takes_the_next_and_searches_once_it_has_a_model(bench, endpoint):
    search = await bench("verdict: wrong", rounds=1, tune=1)
    search.start(headless=False)
    await search.until(lambda session: session.state == "waiting")
    with pytest.raises(InputError, match="waits for a kernel"):
        await search.send(ev.Continued())
    async with await SessionFile.open(search.path) as file:
        await search.send(ev.Submitted(await file.put_candidate(Candidate(MODEL, f"// tune: A = 1, 2, 4\n{KERNEL}"))))
        session = await search.until(lambda session: session.best == "b3" and session.state == "waiting")
        assert (len(session.branches), search.doubles.starts) == (3, 1)
        await set_models(file, ["test-model"], endpoint.url)
    session = await search.task
    assert session.stop_cause == "rounds" and "b3" in session.rounds[0].seeds


async def test_with_no_kernel_either_it_needs_a_model(new):
    with pytest.raises(ModelNeededError):
        await new(models=())


def test_only_a_script_that_asks_waits():
    gates = ("auto", 20.0, "wait")
    assert [patience(SearchConfig("cpu", gate=gate), headless=True) for gate in gates] == [0, 20, math.inf]
    assert [patience(SearchConfig("cpu", gate=gate), headless=False) for gate in gates] == [3600, 3600, math.inf]
