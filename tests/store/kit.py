"""A small session, and ways to get at its file from the side."""

import hashlib
import sqlite3
from contextlib import closing

from kerneltui.records import events as ev
from kerneltui.records.candidate import Candidate
from kerneltui.records.config import SearchConfig
from kerneltui.records.problem import Problem
from kerneltui.records.verdict import Timing, Verdict
from kerneltui.store.file import SessionFile

CREATED = ev.SessionCreated(Problem("tiny", "raise SystemExit('a problem must not run here')"), SearchConfig("cpu"))


async def write(path):
    async with await SessionFile.create(path, CREATED) as file:
        await file.append(
            ev.RoundStarted(0),
            ev.IdeaAdded("i1", 0, "an idea", "model"),
            ev.BranchAdded("b1", 0, "i1", "a model"),
            ev.BranchWritten("b1", await file.put_candidate(Candidate("model", "kernel"))),
            ev.BranchJudged("b1", Verdict("correct", timing=Timing(1, 1, 1, 2, 2, 2))),
            ev.StateChanged("done"),
        )
    return path


async def load(path, writable=True):
    async with await SessionFile.open(path, writable) as file:
        return await file.load()


def sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


def folder_state(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir() if path.is_file()}
