"""Suites that ship with kerneltui."""

import asyncio
import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from kerneltui import paths
from kerneltui.cli import cli
from kerneltui.records.errors import InputError
from kerneltui.store import catalog
from kerneltui.store.suites import read_suite
from kerneltui.suite.create import create_suite
from kerneltui.suite.delete import delete_suite
from tests.suite.kit import asked, write_problems
from tests.tui import suites, synthetic


def said(*arguments):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False).output


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """The suite m, which no test may change."""
    real, folder = paths.shipped, tmp_path / "shipped"
    monkeypatch.setattr(paths, "shipped", lambda name: folder if name == "sessions" else real(name))
    path = asyncio.run(suites.shipped())
    before = {file: file.read_bytes() for file in folder.iterdir()}
    yield path
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_it_is_one_row_after_the_users_own_and_refuses_every_change(shipped):
    asyncio.run(synthetic.write(paths.home() / "mine.ktui", rounds=1))
    rows = said("list").splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["mine", "m"] and "shipped" in rows[1]
    listed = [(one["name"], one["shipped"]) for one in json.loads(said("list", "--json"))]
    assert listed == [("mine", False), ("m", True), ("m.layer", True), ("m.pooler", True)]
    assert "kerneltui export m --as patch" in (shown := said("show", "m"))
    assert "resume" not in shown and "rejudge" not in shown
    for command in ("resume m", "rejudge m", "steer m stop", "steer m skip layer", "steer m.layer stop"):
        assert "ships with kerneltui" in said(*command.split())
    with pytest.raises(InputError, match="ships with kerneltui"):
        asyncio.run(delete_suite(shipped))


def test_the_users_own_of_the_same_name_wins(shipped, endpoint):
    own = asyncio.run(synthetic.write(paths.home() / "m.ktui", rounds=1))
    assert (catalog.find_suite("m"), catalog.find_session("m")) == (None, own)
    assert catalog.command_word(shipped) == str(shipped)
    own.unlink()

    own = asyncio.run(create_suite(write_problems(["layer"]), replace(asked(endpoint.url), name="m")))
    assert catalog.find_suite("m") == own and catalog.find_session("m.layer").parent == paths.home()
    assert json.loads(said("show", "m", "--json"))["sessions"] == ["m.layer"]
    assert catalog.free_name("m.pooler") == "m.pooler-2"


async def test_each_that_ships_has_its_sessions_and_a_shipped_workload():
    for path in paths.shipped("sessions").glob(f"*{paths.SUITE_SUFFIX}"):
        suite = await read_suite(path)
        assert suite.sessions and not suite.unreadable
        assert (paths.shipped("workloads") / f"{suite.workload.name}.py").is_file()
