"""Suites of synthetic searches."""

import shutil

from kerneltui import paths
from kerneltui.records import events as ev
from kerneltui.records.config import SearchConfig
from kerneltui.records.end_to_end import BlockOutcome, EndToEnd
from kerneltui.records.problem import Problem
from kerneltui.records.suite import Checked, Member, SuiteCreated
from kerneltui.store.suites import SuiteFile
from tests.tui import synthetic

CONFIG = SearchConfig(target="cuda", models=synthetic.MODELS, max_usd=20)
CHECK = EndToEnd(
    "correct", "", 8.0, 12.0, 1.5, "torch.compile", 10.0, 1.25,
    blocks=(BlockOutcome("m.layer", "b9", "", 6), BlockOutcome("m.pooler", "b2", "it made the run slower")),
)  # fmt: skip


def block(name, share, searched=True):
    session = (f"m.{name}", synthetic.SESSION_ID, "") if searched else ("", "", "it overlaps layer")
    modules = tuple(f"encoder.{n}.{name}" for n in range(6))
    return Member(name, *session, share, 1 / (1 - 0.8 * share), f"Bert{name.title()}", modules, "forward")


async def model():
    """Two searched blocks, and one between them that is not."""
    await synthetic.write(paths.home() / "m.layer.ktui", rounds=2)
    await synthetic.write(paths.home() / "m.pooler.ktui", rounds=1)
    members = (block("layer", 0.8), block("attention", 0.45, searched=False), block("pooler", 0.1))
    await SuiteFile.create(
        path := paths.home() / "m.suite", SuiteCreated("5" * 16, CONFIG, members, Problem("bert", ""), 12)
    )
    return path


async def shipped():
    """`model`, stopped and checked. The caller has put a folder of its own in the place of the shipped sessions'."""
    await append(path := await model(), Checked(CHECK, {}), ev.StateChanged("stopped", "2 searches can go on"))
    return paths.home().rename(paths.shipped("sessions")) / path.name


async def problems(count, rounds=1):
    first = await synthetic.write(paths.home() / "k.p0.ktui", rounds=rounds)
    for n in range(1, count):
        shutil.copy(first, first.with_name(f"k.p{n}.ktui"))
    members = (
        *(Member(f"p{n}", f"k.p{n}", synthetic.SESSION_ID) for n in range(count)),
        Member("bad", reason="no Model"),
    )
    await SuiteFile.create(path := paths.home() / "k.suite", SuiteCreated("5" * 16, CONFIG, members))
    await append(path, ev.StateChanged("done", "every search has ended"))
    return path


async def append(path, *events):
    async with await SuiteFile.open(path) as file:
        await file.append(*events)
