"""A suite's wall time with a slow model, beside that of one session at a time. python benchmarks/suite.py

A loopback server answers each request after 0.5 to 1.5 times `--delay`. The compiler and the judge are doubles that
take the times of a GPU's, in proportion to a reply of two minutes. With `--real` they are those of the cpu target.
"""

import argparse
import asyncio
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from kerneltui.control import engine_process
from kerneltui.policy.suite import score
from kerneltui.search.options import EngineOptions
from kerneltui.search.services import Services
from kerneltui.store.suites import read_suite
from kerneltui.suite import devices, overlap
from kerneltui.suite import engine as suite_engine
from kerneltui.suite.create import create_suite
from tests.endpoint import Endpoint
from tests.search.kit import KERNEL, Author, Doubles, code
from tests.suite.kit import asked, write_problems

REPLY, START, BUILD, VERDICT = 120, 8, 10, 3  # seconds
numbers = itertools.count(1)


class Timed(Doubles):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def judges(self, spec, options, note):
        return Timed(self.scale)

    async def start(self):
        await asyncio.sleep(START * self.scale)
        return await super().start()

    async def build(self, candidate):
        await asyncio.sleep(BUILD * self.scale)
        return await super().build(candidate)

    async def judge(self, build, confirm=False):
        await asyncio.sleep(VERDICT * self.scale)
        return await super().judge(build, confirm)


class Counted(Services):
    """Counts the judges' starts, and the most that are in memory at once."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.builder, self.starts, self.open, self.most_open = inner, inner.builder, 0, set(), 0

    def judges(self, *arguments):
        pool = self.inner.judges(*arguments)
        self.open.add(pool)
        self.starts, self.most_open, close = self.starts + 1, max(self.most_open, len(self.open)), pool.close

        async def closed():
            await close()
            self.open.discard(pool)

        pool.close = closed
        return pool


async def one_suite(folder, arguments):
    folder.mkdir()
    os.environ["KERNELTUI_HOME"] = str(folder / "home")
    author, delays = Author(), random.Random(0)

    def write(prompt):
        number = next(numbers)  # new code, so that neither a build nor a verdict is reused
        return code(f"speed: {delays.uniform(1, 3)}", kernel=f'{KERNEL}extern "C" int id() {{ return {number}; }}\n')

    def respond(task, prompt):
        time.sleep(arguments.delay * delays.uniform(0.5, 1.5))
        return author(task, prompt)

    author.write = write
    services = Counted(Services() if arguments.real else Timed(arguments.delay / REPLY))
    with Endpoint(respond) as endpoint:
        problems = write_problems([f"p{number}" for number in range(arguments.problems)], folder)
        config = {
            "rounds": arguments.rounds,
            "ideas": arguments.ideas,
            "branches": 2,
            "max_tokens": arguments.max_tokens,
        }
        path = await create_suite(problems, asked(endpoint.url, fresh=True, **config))
        started = time.perf_counter()
        await suite_engine.run_suite(path, EngineOptions(headless=True), services)
        seconds, suite = time.perf_counter() - started, await read_suite(path)
        assert suite.state == "done" and score(suite).correct == arguments.problems, suite.reason
        assert services.most_open == 1
        return seconds, services.starts, len(endpoint.requests)


async def main(folder, arguments):
    os.environ |= {
        "KERNELTUI_CACHE": f"{folder}/cache",
        "KERNELTUI_LOCKS": str(folder),
        "XDG_CONFIG_HOME": f"{folder}/config",
    }
    os.environ.pop("OPENAI_API_KEY", None)
    if arguments.real:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
    else:  # the engines' own clocks shrink with the rest
        devices.LEAST_START_SECONDS *= arguments.delay / REPLY
        suite_engine.POLL_SECONDS = engine_process.POLL_SECONDS = 0.05
    print(f"{arguments.problems} problems, one device, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    times = []
    for name, sessions in (("overlapping", overlap.SESSIONS_PER_DEVICE), ("one at a time", 1)):
        overlap.SESSIONS_PER_DEVICE = sessions
        seconds, starts, requests = await one_suite(folder / str(sessions), arguments)
        print(f"{name:14} {seconds:7.1f} s   {starts:3} starts of a judge   {requests:4} requests")
        times.append(seconds)
    print(f"{times[1] / times[0]:.2f}× as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=4.0, help="seconds that a reply takes, on average")
    parser.add_argument("--problems", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ideas", type=int, default=4, help="each has two branches")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--real", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), parser.parse_args()))
