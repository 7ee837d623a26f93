"""Tests that need a small file system at $SMALL_DISK. test_faults.py mounts one and runs them."""

import asyncio
import os
import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from kerneltui.control.engine_process import run_engine
from kerneltui.records import events as ev
from kerneltui.records.errors import KerneltuiError
from kerneltui.search.options import EngineOptions
from kerneltui.search.services import Services
from tests.endpoint import Endpoint
from tests.scale import rig

ONE_ROUND = {"rounds": 1, "ideas": 1, "branches": 2}


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr("kerneltui.search.disk_retry.RETRY_SECONDS", 0.05)
    monkeypatch.setattr("kerneltui.search.evaluation.FULL_DISK_SECONDS", 0.05)
    (folder := Path(os.environ["SMALL_DISK"], "folder")).mkdir()
    yield folder
    shutil.rmtree(folder)


def fill(folder):
    with (folder / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("then", ["space is freed", "ctrl-c"])
async def test_the_search_pauses_with_a_message_and_loses_no_reply(disk, tmp_path, monkeypatch, then):
    monkeypatch.setenv("KERNELTUI_HOME", str(disk))
    author, full, heard, interrupted = rig.Writer(), threading.Event(), [], asyncio.Event()
    with Endpoint(lambda task, prompt: (task == "ideas" or full.wait(60)) and author(task, prompt)) as endpoint:
        search = await rig.create(tmp_path, endpoint.url, **ONE_ROUND)
        listeners = [lambda session, entry: heard.append(entry.event)]
        engine = run_engine(search.path, EngineOptions(headless=True), search.doubles, listeners, interrupted)
        engine = asyncio.create_task(engine)
        await rig.until(lambda: len(endpoint.prompts("write")) == 2)
        with closing(sqlite3.connect(search.path, timeout=60, check_same_thread=False)) as db:
            await asyncio.to_thread(db.execute, "BEGIN IMMEDIATE")  # a write under way would free its journal's room
            fill(disk)
        full.set()
        session = await search.until(lambda session: session.state == "waiting")
        assert session.reason.startswith("the disk that holds twice.ktui is full")
        assert ev.Noted(f"paused: {session.reason}", "warning") in heard
        with pytest.raises(KerneltuiError, match="is full"):  # so it is not acknowledged
            await search.send(ev.Hinted("a hint"))
        if then == "ctrl-c":
            interrupted.set()
            with pytest.raises(KerneltuiError, match="is full"):
                await engine
            assert (await search.session()).state == "stopped" and not search.doubles.open
        (disk / "filler").unlink()
        await (search.run() if then == "ctrl-c" else engine)
    session = await search.session()
    assert (session.state, [branch.verdict.outcome for branch in session.branches.values()]) == (
        "done",
        ["correct"] * 2,
    )
    assert len(endpoint.prompts("write")) == (4 if then == "ctrl-c" else 2)


async def test_a_new_search_is_refused_and_leaves_no_file(disk, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELTUI_HOME", str(disk))
    (disk / "room").write_bytes(bytes(8192))
    fill(disk)
    (disk / "room").unlink()
    with Endpoint(rig.Writer()) as endpoint, pytest.raises(KerneltuiError, match="is full"):
        await rig.create(tmp_path, endpoint.url)
    assert not list(disk.glob("*twice*"))


async def test_builds_wait_for_a_full_temporary_folder(disk, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(disk))
    monkeypatch.setenv("KERNELTUI_CACHE", str(tmp_path / "cache"))
    with Endpoint(rig.Writer()) as endpoint:
        search = await rig.create(tmp_path, endpoint.url, **ONE_ROUND)
        search.doubles.builder = Services().builder
        fill(disk)
        search.start()
        session = await search.until(lambda session: session.notes)
        assert "the temporary folder is full" in session.notes[0].event.text
        (disk / "filler").unlink()
        assert [branch.verdict.outcome for branch in (await search.task).branches.values()] == ["correct"] * 2
