"""The user's own kernels beside a suite's and the bank's."""

import asyncio
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from kerneltui.build.candidate import save_candidate
from kerneltui.cli import cli
from kerneltui.cli.common.suite_summary import overview, suite_json
from kerneltui.control.own_kernels import own_kernels
from kerneltui.policy.workbench import switch_words
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.search.options import EngineOptions
from kerneltui.store.suites import read_suite
from kerneltui.suite.create import create_suite
from kerneltui.suite.engine import run_suite
from tests.search.kit import KERNEL, MODEL, Doubles, code, correct
from tests.suite.kit import Devices, asked, write_problems


def save(folder, comment="speed: 1"):
    save_candidate(Candidate(MODEL, f"// {comment}\n{KERNEL}"), Path(folder), "cpu")
    return Path(folder)


def test_a_seed_finds_its_problem_or_asks_for_its_name():
    def found(*seeds, names=("a", "b")):
        return {name: list(own) for name, own in own_kernels(list(map(Path, seeds)), names, "cpu").items()}

    save("mine/a"), save("x=y")
    assert found("mine") == found("mine/a") == {"a": ["mine/a"]}
    assert found("b=mine/a", "b=x=y") == {"b": ["mine/a", "x=y"]}
    assert found("x=y", names=["x"]) == {"x": ["x=y"]}
    assert list(own_kernels([Path("x=y")], ("a", "b"), "cpu", searched=["b"])) == ["b"]
    for seed, message in (("x=y", "The names are a, b"), ("c=mine/a", "The names are"), ("a=no", "does not exist")):
        with pytest.raises(InputError, match=message):
            found(seed)


def test_a_gain_that_a_disturbance_hides_is_no_reason_to_keep_yours():
    def noisy(speed, disturbed):
        verdict = correct(speed)
        return replace(verdict, timing=replace(verdict.timing, high_ms=9.0, disturbed=disturbed))

    assert switch_words(noisy(4, "busy"), correct(1)) == "+300% (disturbed)"
    assert switch_words(noisy(0.5, "busy"), correct(1)) == switch_words(noisy(1.1, ""), correct(1)) == "keep yours"


async def test_a_suite_and_the_bank_say_whether_to_switch(endpoint, author, monkeypatch):
    author.write = lambda prompt: code("speed: 3")
    save("mine/a", "speed: 2"), save("mine/b", "speed: 4")
    path = await create_suite(write_problems("abc"), replace(asked(endpoint.url), seeds=(Path("mine"),)))
    await run_suite(path, EngineOptions(headless=True), Devices(), interrupted=asyncio.Event())
    suite = await read_suite(path)
    assert [member["speedup_seed"] for member in suite_json("s", suite)["members"]] == [1.5, 1.0, None]
    table = "\n".join(overview(path, suite))
    assert "over yours" in table and "+50%" in table and "keep yours" in table

    monkeypatch.setattr("kerneltui.control.rejudge_bank.Services", Doubles)
    command = ["bank", "judge", "a.py", "--seed", "mine/a", "--target", "cpu"]
    said, printed = [await asyncio.to_thread(CliRunner().invoke, cli, command + more) for more in ([], ["--json"])]
    assert said.exit_code == 0 and "+50%" in said.stdout and "yours: mine/a" in said.stdout
    rows = map(json.loads, printed.stdout.splitlines())
    assert [(row["yours"], row["speedup_seed"]) for row in rows] == [(False, 1.5), (True, 1.0)]


async def test_with_no_model_a_suite_judges_the_problems_that_have_a_seed_and_ends():
    new = replace(asked(None), models=(), seeds=(save("a", "tune: N = 1, 2"),))
    path = await create_suite(write_problems("ab"), new)
    await run_suite(path, EngineOptions(), Devices(), interrupted=asyncio.Event())
    members = suite_json("s", await read_suite(path))["members"]
    assert [(member["state"], member["speedup_seed"]) for member in members] == [("done", 2.0), ("refused", None)]
