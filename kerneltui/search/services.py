"""The outside world of an engine: judges, builders and models. Sessions that run in one process share one."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol, runtime_checkable

from kerneltui.build.builder import Builder, can_build
from kerneltui.build.result import Build
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from kerneltui.judge.rehearsal import Rehearsals
from kerneltui.llm.connect import connect
from kerneltui.llm.interface import Model
from kerneltui.records.candidate import Candidate
from kerneltui.records.config import SearchConfig
from kerneltui.records.hardware import Device, Sample
from kerneltui.records.models import ModelSpec
from kerneltui.records.problem import Baseline, Problem, Rival
from kerneltui.records.verdict import Verdict
from kerneltui.search.options import EngineOptions
from kerneltui.settings.file import Settings


def judge_spec(problem: Problem, config: SearchConfig, data_dir: str, settings: Settings) -> JudgeSpec:
    return JudgeSpec(
        problem=problem,
        target=config.target,
        precision=config.precision,
        timeout=config.timeout,
        data_dir=data_dir,
        max_error=config.max_error,
        frozen=config.frozen,
        backward=config.backward,
        readable=settings.include_dirs,
    )


class Builds(Protocol):
    """What the engine needs of a `Builder`. A kernel that does not compile is a build with a failure, not an error."""

    async def build(self, candidate: Candidate) -> Build: ...


class Judges(Protocol):
    """What the engine needs of a pool, which judges `size` builds at once. `judge.interface.Judge` has the contract."""

    @property
    def size(self) -> int: ...
    async def start(self) -> Baseline: ...
    async def judge(self, build: Build, confirm: bool = False) -> Verdict: ...
    def rivals(self, known: Sequence[Rival] = ()) -> AsyncGenerator[Rival, None]: ...
    async def counters(self, build: Build) -> dict[str, str]: ...
    async def samples(self) -> list[Sample]: ...
    async def close(self) -> None: ...


@runtime_checkable
class Cluster(Protocol):
    """Judges on other machines, which build there too."""

    async def build(self, candidate: Candidate, include_dirs: Sequence[str]) -> Build: ...


class Services:
    """Makes the real ones. Tests and benchmarks override its methods."""

    def __init__(self) -> None:
        self._builders: dict[Device, Builder] = {}
        self.rehearse = Rehearsals()

    def judges(self, spec: JudgeSpec, options: EngineOptions, note: Callable[[str], None]) -> Judges:
        return open_pool(spec, options.gpus, options.ray, note)

    def can_build(self, device: Device) -> bool:
        return can_build(device.target)

    def builder(self, device: Device, include_dirs: Sequence[str]) -> Builds:
        """One for each device, so that all the sessions together run one compiler a core."""
        if device not in self._builders:
            self._builders[device] = Builder(device, include_dirs)
        return self._builders[device]

    def model(self, spec: ModelSpec) -> Model:
        return connect(spec)
