"""`kill -9` of the engine, a judge or a runner at seeded points of one search. python benchmarks/kills.py

The engine, the compiler and the judge are the real ones, on the cpu target. A loopback server stands for the model,
and commands are sent throughout. The seed fixes the victims, the events that they die after, and the delays.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from kerneltui.control import commands
from kerneltui.records import events as ev
from kerneltui.store.file import SessionFile
from tests.endpoint import Endpoint
from tests.scale import rig
from tests.store.kit import sql

DEPTHS = {"engine": 0, "judge": 1, "runner": 3}
VICTIMS = ("engine", "judge", "engine", "runner")
STEPS = (ev.StateChanged, ev.Asked, ev.Answered, ev.BranchBuilt, ev.BranchJudged, ev.RoundFinished)
ORPHAN_SECONDS = 20


class Ordeal:
    def __init__(self, search, file, session):
        self.search, self.file, self.session = search, file, session
        self.engine = rig.resume(search.path)
        self.acknowledged, self.counts = [], Counter()

    async def after(self, step):
        """Wait for the engine's next event of a kind."""
        await self.file.refresh(self.session)
        async with asyncio.timeout(280):
            while not any(isinstance(entry.event, step) for entry in await self.file.refresh(self.session)):
                assert self.engine.poll() is None, f"the engine ended by itself: {self.session.reason}"
                await asyncio.sleep(0.01)

    async def command(self):
        """As `kerneltui steer` does. A rule is taken back at once, so that prompts stay short."""
        session = await self.file.load()
        for number in itertools.count():
            async with await SessionFile.open(self.file.path) as file:
                await commands.send(file, ev.Hinted(f"rule {number}", standing=True), session)
                self.acknowledged.append(f"rule {number}")
                await file.refresh(session)
                await commands.send(file, commands.undo_command(session), session)
            await asyncio.sleep(0.5)

    async def kill(self, victim, dice):
        step, delay = dice.choice(STEPS), dice.choice((0, 0.02, 0.3)) * dice.random()
        # A branch is blamed for the second runner, or the third judge, that dies on it. So these move on first.
        await self.after(step if victim == "engine" else ev.BranchJudged)
        await asyncio.sleep(delay)
        while True:
            target = (await rig.until(lambda: rig.workers(self.engine.pid, DEPTHS[victim])))[0]
            below = rig.family(target.pid)
            with suppress(psutil.NoSuchProcess):
                target.kill()
                break
        self.counts[f"kills of the {victim}"] += 1
        await rig.until(lambda: all(map(rig.ended, [target, *below])), ORPHAN_SECONDS)
        if victim == "engine":
            self.engine.wait()
            await self.check_file()
            self.engine = rig.resume(self.search.path)

    async def check_file(self):
        session = await self.search.session()
        assert (session.state, session.reason) == ("stopped", "the engine ended unexpectedly"), session.reason
        assert await asyncio.to_thread(sql, self.file.path, "PRAGMA integrity_check") == [("ok",)]
        self.counts["requests in flight at a kill"] += sum(not one.answered for one in session.requests.values())

    async def finish(self):
        await self.after(ev.BranchJudged)
        await commands.send(self.file, ev.Configured({"rounds": len(self.session.rounds) + 1}))
        assert await asyncio.to_thread(self.engine.wait, 280) == 0

    async def check_session(self, endpoint):
        session, events = await self.file.load(), [entry.event for entry in await self.file.events()]
        assert session.state == "done" and not session.unjudged
        assert [path.name for path in self.file.path.parent.glob("*.ktui*")] == [self.file.path.name]
        assert set(self.acknowledged) <= {event.text for event in events if isinstance(event, ev.Hinted)}
        verdicts = [event for event in events if isinstance(event, ev.BranchJudged)]
        assert rig.judged_once(verdicts) == sorted(session.branches)
        assert not [event for event in verdicts if event.verdict.outcome != "correct"]
        stored = set()
        for event in events:
            if isinstance(event, ev.Asked):
                assert (event.task, event.round, event.branch) not in stored, f"{event} was already answered"
            elif isinstance(event, ev.Answered) and not event.interrupted:
                asked = session.requests[event.request].asked
                stored.add((asked.task, asked.round, asked.branch))
        assert len(stored) <= len(endpoint.requests) <= len(session.requests)  # none went out unrecorded
        self.counts["replies stored"], self.counts["requests sent"] = len(stored), len(endpoint.requests)
        self.counts["branches"], self.counts["commands"] = len(session.branches), 2 * len(self.acknowledged)


async def run(folder, kills, seed, tell=lambda text: None):
    """Raises AssertionError or TimeoutError at the first thing that does not hold."""
    dice, author = random.Random(seed), rig.Writer()

    def respond(task, prompt):
        time.sleep(0.1)  # so that kills find requests in flight
        return author(task, prompt)

    with Endpoint(respond) as endpoint:
        search = await rig.create(folder, endpoint.url, rounds=9999, ideas=1, branches=2, beam=1)
        async with await SessionFile.open(search.path) as file:
            ordeal = Ordeal(search, file, await file.load())
            commanding = asyncio.create_task(ordeal.command())
            try:
                for number, victim in enumerate(itertools.islice(itertools.cycle(VICTIMS), kills), 1):
                    await ordeal.kill(victim, dice)
                    tell(f"{number:4} {victim:7} at event {ordeal.session.last_event}")
                await ordeal.finish()
            finally:
                commanding.cancel()
                ordeal.engine.kill()
                ordeal.engine.wait()
                with suppress(asyncio.CancelledError):
                    await commanding
            await ordeal.check_session(endpoint)
    return ordeal.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        rig.isolate(scratch)
        counts = asyncio.run(run(scratch, arguments.kills, arguments.seed, lambda text: print(text, flush=True)))
    print(*(f"{count:6} {name}" for name, count in counts.items()), sep="\n")
    print(f"nothing lost, no orphan, no reply asked for twice; {time.monotonic() - started:.0f} s")
