"""A suite on the search's doubles, with its engine in this process."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from kerneltui.control.create import NewSearch
from kerneltui.control.resume import Changes
from kerneltui.search.options import EngineOptions
from kerneltui.store.suites import read_suite
from kerneltui.suite.create import create_suite
from kerneltui.suite.engine import run_suite
from kerneltui.suite.resume import change_suite
from kerneltui.workload.blocks import Block
from tests.search.kit import PROBLEM, Doubles


class Devices(Doubles):
    """Gives each turn a judge of its own, and notes who had which cards."""

    def __init__(self):
        super().__init__()
        self.turns, self.made, self.most_open = [], [], 0

    def judges(self, spec, options, note):
        self.most_open = max(self.most_open, 1 + sum(judge.open for judge in self.made))
        self.turns.append((spec.problem.name, options.gpus))
        self.made.append(judge := Doubles())
        judge.may_judge, judge.spec, judge.open = self.may_judge, spec, True
        return judge

    @property
    def order(self):
        return "".join(name for name, _ in self.turns)


def write_problems(names, folder=Path()):
    """Each has other code, so that the bank does not pass one's kernels to another."""
    for name in names:
        (folder / f"{name}.py").write_text(f"{PROBLEM}\nname = {name!r}\n")
    return [str(folder / f"{name}.py") for name in names]


def asked(url, price=None, **config):
    config = {"target": "cpu", "rounds": 1, "ideas": 1, "branches": 1, "beam": 1} | config
    return NewSearch(name="s", models=("test-model",), base_url=url, price=price, config=config)


def block(name, modules, share, class_name=None, phase="forward", leaf=False, problem="problem.py"):
    return Block(name, class_name or name.title(), tuple(modules), phase, 1, share, problem, None, leaf=leaf)


def nested(*blocks):
    """Each runs within those whose modules hold its own."""

    def holds(outer, inner):
        return outer is not inner and any(
            a in ("", b) or b.startswith(f"{a}.") for a in outer.modules for b in inner.modules
        )

    return tuple(replace(one, within=tuple(outer.name for outer in blocks if holds(outer, one))) for one in blocks)


class Run:
    def __init__(self, path):
        self.path, self.devices, self.task = path, Devices(), None

    @classmethod
    async def of(cls, names, url, **config):
        return cls(await create_suite(write_problems(names), asked(url, **config)))

    async def run(self, **options):
        options = EngineOptions(headless=True, **options)
        self.ending = await run_suite(self.path, options, self.devices, interrupted=asyncio.Event())
        return await read_suite(self.path)

    def start(self):
        self.task = asyncio.create_task(self.run())

    async def change(self, **config):
        await change_suite(self.path, Changes(config=config), check=False)

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition(suite := await read_suite(self.path)):
                assert not self.task.done(), self.task.result().reason
                await asyncio.sleep(0.02)
        return suite
