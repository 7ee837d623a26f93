"""A figure against the strongest PyTorch is marked while some of PyTorch's forms are still to be timed."""

import pytest
from msgspec.structs import replace

from kerneltui.cli.common.suite_summary import list_row, overview
from kerneltui.store.suites import read_suite
from kerneltui.tui.lines import plain
from kerneltui.tui.views import members, sessions, suite_status
from kerneltui.tui.views.documents import Document
from tests.tui import suites, synthetic


@pytest.mark.parametrize("final", [True, False])
async def test_every_view_of_a_suite_marks_it(monkeypatch, final):
    monkeypatch.setattr(synthetic, "RIVALS", replace(synthetic.RIVALS, final=final))
    suite = await read_suite(path := await suites.problems(1))
    summaries = (
        sessions.summarize_suite(path, suite, False),
        sessions.summarize(path, suite.sessions["p0"], False, Document()),
    )
    views = [list_row(path, suite)[-2], next(line for line in overview(path, suite) if line.startswith("p0"))]
    for width in (76, 150):
        views += [plain(sessions.row(summary, 0, width)) for summary in summaries]
        views += map(plain, [members.row(suite, "p0", 2, width), members.describe(suite, "p0", width)[-1]])
        views.append(plain(suite_status.gains(suite, width)[0]))
    assert [view for view in views if ("so far" in view) == final] == []
