"""Spreads builds over judges, and keeps their failures away from the search."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar

from kerneltui.hardware import nvml
from kerneltui.judge.interface import Build, DeviceBusyError, Judge, JudgeLostError, JudgeSpec
from kerneltui.judge.local import LocalJudge
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.records.events import CompileTimed
from kerneltui.records.hardware import Sample
from kerneltui.records.problem import Baseline
from kerneltui.records.verdict import Verdict

T = TypeVar("T")
IDLE_SECONDS = 60.0
BUSY_SECONDS = 10.0
LOSSES = 3  # in a row, before a judge is retired


class Pool:
    def __init__(self, judges: Sequence[Judge], note: Callable[[str], None] = lambda text: None) -> None:
        self._judges, self._note = list(judges), note
        self._free = list(judges)
        self._changed = asyncio.Condition()
        self._losses: Counter[str] = Counter()
        self._last_used: dict[str, float] = {}
        self._last_error = ""
        self._compiling: Judge | None = None
        self._janitor: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def size(self) -> int:
        return max(1, len(self._judges))

    async def start(self) -> Baseline:
        return await self._on_any(lambda judge: judge.start())

    async def judge(self, build: Build, confirm: bool = False) -> Verdict:
        if build.failure:
            return build.failure
        return await self._on_any(lambda judge: judge.judge(build, confirm))

    async def counters(self, build: Build) -> dict[str, str]:
        return await self._on_any(lambda judge: judge.counters(build))

    async def time_compiled(self) -> CompileTimed:
        self._compiling = self._judges[0]
        try:
            return await self._compiling.time_compiled()
        finally:
            self._compiling = None

    async def samples(self) -> list[Sample]:
        return list(await asyncio.gather(*(judge.sample() for judge in self._judges)))

    async def close(self) -> None:
        if self._janitor:
            self._janitor.cancel()
            self._janitor = None
        await asyncio.gather(*(judge.close() for judge in self._judges))

    async def _on_any(self, work: Callable[[Judge], Awaitable[T]]) -> T:
        self._janitor = self._janitor or asyncio.create_task(self._free_idle_devices())
        told = False
        while True:
            judge = await self._take()
            try:
                result = await work(judge)
                self._losses[judge.label] = 0
                return result
            except DeviceBusyError as error:
                if not told:
                    self._note(f"{judge.label}: {error}. Trying again every {BUSY_SECONDS:.0f} s")
                told = True
            except JudgeLostError as error:
                self._lose(judge, error)
                continue
            finally:
                await self._give_back(judge)
            await asyncio.sleep(BUSY_SECONDS)

    def _lose(self, judge: Judge, error: JudgeLostError) -> None:
        self._losses[judge.label] += 1
        self._last_error = f"{judge.label}: {error}"
        if self._losses[judge.label] >= LOSSES:
            self._judges.remove(judge)
            self._note(f"{judge.label} is retired after failing {LOSSES} times: {error}")

    async def _take(self) -> Judge:
        async with self._changed:
            await self._changed.wait_for(lambda: self._free or not self._judges)
            if not self._judges:
                raise KerneltuiError(f"no judge is left. {self._last_error}")
            return self._free.pop(0)

    async def _give_back(self, judge: Judge) -> None:
        self._last_used[judge.label] = time.monotonic()
        if judge in self._judges:
            self._free.append(judge)
        async with self._changed:
            self._changed.notify_all()

    async def _free_idle_devices(self) -> None:
        while True:
            await asyncio.sleep(IDLE_SECONDS / 4)
            for judge in list(self._free):
                idle = time.monotonic() - self._last_used.get(judge.label, float("inf"))
                if idle > IDLE_SECONDS and judge in self._free and judge is not self._compiling:
                    self._free.remove(judge)
                    try:
                        await judge.close()
                    finally:
                        await self._give_back(judge)


def open_pool(
    spec: JudgeSpec,
    gpus: Sequence[int] = (),
    ray: str | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> Pool:
    if ray:
        raise InputError("--ray is not available in this version")
    if spec.target == "cpu":
        return Pool([LocalJudge(spec)], note)
    return Pool([LocalJudge(spec, card) for card in choose_cards(gpus)], note)


def choose_cards(gpus: Sequence[int]) -> list[nvml.Card]:
    """The cards asked for by their nvidia-smi numbers, else the least busy one."""
    cards = {card.index: card for card in nvml.cards()}
    if not cards:
        raise InputError("no NVIDIA GPU is visible. See `kerneltui doctor`")
    if unknown := [str(index) for index in gpus if index not in cards]:
        raise InputError(f"--gpus: there is no GPU {', '.join(unknown)}. Visible: {', '.join(map(str, cards))}")

    def load(card: nvml.Card) -> tuple[float, ...]:
        sample = nvml.sample(card)
        return nvml.exclusive(card), sample.others or 0, sample.utilization or 0, (sample.memory_used or 0) >> 30

    return [cards[index] for index in dict.fromkeys(gpus)] or [min(cards.values(), key=load)]
