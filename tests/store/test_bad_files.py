"""Truncated, foreign, newer and hostile files get a message, and stay as they are."""

import asyncio
import json
import random
import sqlite3
import subprocess
import sys
import zlib
from types import SimpleNamespace

import pytest

from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from kerneltui.records.verdict import Timing, Verdict
from kerneltui.store.file import MAX_TEXT_BYTES, SessionFile
from tests.store.kit import folder_state, load, sql, write


def cut(size):
    return lambda path: path.write_bytes(path.read_bytes()[:size])


def run(*statements):
    return lambda path: [sql(path, statement) for statement in statements]


def event(kind, **fields):
    return lambda path: sql(path, "INSERT INTO events (time, body) VALUES (1, ?)", json.dumps({"type": kind} | fields))


def foreign_with_a_log(path):
    """Another program's database as a crash leaves it. Merely opening it with SQLite would rewrite it."""
    db = sqlite3.connect(other := path.parent.parent / "other.db")
    db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x); INSERT INTO t VALUES (1);")
    for suffix in ("", "-wal"):
        path.with_name(path.name + suffix).write_bytes(other.with_name(other.name + suffix).read_bytes())
    db.close()


ZERO = dict.fromkeys(("time_ms", "low_ms", "high_ms", "reference_ms", "reference_low_ms", "reference_high_ms"), 0)
ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT x number, 1.0 time, '' body FROM n"
ENTRY = {"title": "", "source": {"model": ""}}
SPOILED = {
    "empty": (cut(0), "only 0 bytes"),
    "half a header": (cut(50), "only 50 bytes"),
    "whole pages missing": (cut(8192), "cut short"),
    "last bytes missing": (cut(-7), "middle of a page"),
    "text": (lambda path: path.write_text("hello\n" * 99), "not a kerneltui session"),
    "foreign": (foreign_with_a_log, "not a kerneltui session"),
    "newer": (run("PRAGMA user_version = 999"), "newer kerneltui"),
    "no version": (run("PRAGMA user_version = 0"), "no version"),
    "no table": (run("DROP TABLE events"), "no such table"),
    "no events": (run("DELETE FROM events"), "does not start with its problem"),
    "endless view": (run("DROP TABLE events", f"CREATE VIEW events AS {ENDLESS}"), "not a plain table"),
    "trigger": (run("CREATE TRIGGER t AFTER INSERT ON events BEGIN DELETE FROM texts; END"), "not a plain table"),
    "generated column": (run("ALTER TABLE texts ADD big AS (zeroblob(999999999))"), "not a plain table"),
    "not json": (run("UPDATE events SET body = x'ff00' WHERE number = 3"), "event 3 is not one"),
    "not text": (run("UPDATE events SET body = CAST(x'ff1b' AS TEXT) WHERE number = 3"), "damaged"),
    "no time": (run("UPDATE events SET time = 'noon'"), "no valid time"),
    "endless time": (run("UPDATE events SET time = 9e999"), "no valid time"),
    "unknown event": (event("Exploded\x1b[2J"), "event 8 is not one that this kerneltui knows"),
    "second creation": (run("INSERT INTO events SELECT 8, time, body FROM events WHERE number = 1"), "event 8"),
    "dangling branch": (event("BranchCancelled", id="b9"), "there is no 'b9'"),
    "dangling twin": (event("BranchJudged", id="b1", verdict={"outcome": "wrong"}, same_as="b9"), "no branch 'b9'"),
    "dangling hint": (event("Hinted", text="x", on="b9"), "no branch 'b9'"),
    "dangling round": (event("RoundFinished", round=7), "event 8 does not fit"),
    "round out of order": (event("RoundStarted", round=7), "out of order"),
    "own parent": (event("BranchAdded", id="b2", round=0, idea="i1", model="", parent="b2"), "no branch 'b2'"),
    "reused id": (event("BranchAdded", id="b1", round=0, idea="i1", model="", parent="b1"), "added twice"),
    "path as id": (event("BranchAdded", id="../b2", round=0, idea="i1", model=""), "not an id"),
    "zero time": (event("BranchJudged", id="b1", verdict={"outcome": "correct", "timing": ZERO}), "above zero"),
    "bad setting": (event("Configured", changes={"rounds": -1}), "rounds must be"),
    "bank in a circle": (event("BankListed", entries=[ENTRY | {"name": "a", "parent": "a"}]), "from itself"),
}


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("case", SPOILED)
async def test_a_bad_file_gets_a_message_and_is_left_untouched(path, case, writable):
    spoil, message = SPOILED[case]
    spoil(path)
    before = folder_state(path.parent)
    with pytest.raises(InputError, match=message) as caught:
        await load(path, writable)
    assert str(path) in str(caught.value) and str(caught.value).isprintable()
    assert folder_state(path.parent) == before


async def test_list_names_every_bad_file_and_still_lists_the_good_one(path):
    for number, (spoil, _) in enumerate(SPOILED.values()):
        (bad := path.with_stem(f"bad{number}")).write_bytes(path.read_bytes())
        spoil(bad)
        (path.parent.parent / "other.db").unlink(missing_ok=True)
    command = [sys.executable, "-m", "kerneltui", "list", "--json"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, check=True)
    assert [one["name"] for one in json.loads(done.stdout) if not one["shipped"]] == ["tiny"]
    assert done.stderr.count("skipped a file") == len(SPOILED)


@pytest.mark.parametrize("data", [lambda: zlib.compress(bytes(MAX_TEXT_BYTES + 9), 1), lambda: b"x\x9c", lambda: 7])
async def test_a_text_that_is_a_bomb_or_broken_gets_a_message(path, data):
    sql(path, "UPDATE texts SET data = ?", data())
    async with await SessionFile.open(path) as file:
        with pytest.raises(InputError, match="unreadable, or over 32 MB"):
            await file.candidate((await file.load()).branches["b1"].source)
        with pytest.raises(InputError, match="is missing"):
            await file.text("0123")


async def test_random_damage_is_either_harmless_or_named(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: 1_700_000_000.1)  # its bytes are in the file, and would shift every draw
    monkeypatch.setattr("kerneltui.store.file.time", clock)
    whole, dice, refused = (await write(tmp_path / "whole.ktui")).read_bytes(), random.Random(8), 0
    used = [place for place, byte in enumerate(whole) if byte]
    for _ in range(150):
        data = bytearray(whole)
        data[dice.choice(used)] = dice.randrange(256)
        (path := tmp_path / "damaged.ktui").write_bytes(data)
        try:
            async with await SessionFile.open(path, writable=False) as file:
                for branch in (await file.load()).branches.values():
                    await file.candidate(branch.source)
        except InputError:
            refused += 1
        assert path.read_bytes() == data
    assert refused > 50


async def test_an_event_that_would_not_read_back_never_gets_in(path):
    broken = ev.BranchJudged("b1", Verdict("correct", timing=Timing(float("nan"), 1, 1, 1, 1, 1)))
    async with await SessionFile.open(path) as file:
        for bad in (broken, ev.Hinted("\udcff")):
            with pytest.raises(InputError, match="cannot be recorded"):
                await file.append(ev.Noted("with it"), bad)
        assert (await file.load()).last_event == 7
