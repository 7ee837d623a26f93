"""What a branch's row says, and how the cursor gets to it."""

from msgspec.structs import replace

from kerneltui.records import events as ev
from kerneltui.records.suite import Member, SuiteCreated, new_suite
from kerneltui.settings.file import Settings
from kerneltui.tui.app import KernelApp
from kerneltui.tui.lines import plain
from kerneltui.tui.views import chart, ideas, nodes, sessions, status, suite_status
from kerneltui.tui.views.documents import Document
from tests.tui import synthetic
from tests.tui.cockpit import Cockpit, cockpit


async def test_tunings_of_many_macros_name_what_sets_them_apart(live):
    usual = {"BLOCK_ROWS": "64", "BLOCK_COLS": "64", "STAGES": "2"}
    for n, change in enumerate(({"BLOCK_ROWS": "128"}, {"BLOCK_COLS": "128"}, {"STAGES": "3"}), 100):
        added = ev.BranchAdded(f"b{n}", 1, "i1", "tuner", "b1", kind="tune")
        await live.file.append(added, ev.BranchWritten(added.id, ev.Source("", "", usual | change)))
    session = await live.file.load()
    labels = [plain(nodes.label(session, session.branches[f"b{n}"])) for n in (100, 101, 102)]
    assert labels == ["b100 tune BLOCK_ROWS=128", "b101 tune BLOCK_COLS=128", "b102 tune STAGES=3"]


async def test_a_disturbed_timing_is_marked_wherever_its_figure_is(live):
    verdict = synthetic.correct(4)
    verdict = replace(verdict, timing=replace(verdict.timing, disturbed="another process used the GPU"))
    await live.file.append(ev.BranchJudged("b1", verdict))
    session = await live.file.load()
    summary = sessions.summarize(live.file.path, session, False, Document())
    for lines in ([sessions.row(summary, 0, 76)], sessions.story(summary, 76)):
        assert "%*" in " ".join(map(plain, lines))
    assert "disturbed" in " ".join(map(plain, status.header("live", session, False, 78)))
    suite = new_suite(0.0, SuiteCreated("", session.config, (Member("one", "live"),)))
    suite.sessions["one"] = session
    assert "%*" in plain(sessions.row(sessions.summarize_suite(live.file.path, suite, False), 0, 76))
    assert "disturbed" in " ".join(map(plain, suite_status.header("s", suite, True, 78)))


async def test_a_tie_that_reads_higher_changes_no_figure_of_the_best(live):
    def timed(speedup):
        verdict = synthetic.correct(speedup)
        return replace(verdict, timing=replace(verdict.timing, low_ms=0.9 * verdict.timing.time_ms))

    await live.file.append(ev.BranchJudged("b1", timed(4)), ev.BranchJudged("b2", timed(4.04)))
    session = await live.file.load()
    assert (session.best, session.branches["b2"].idea) == ("b1", "i1")
    assert chart.of(session).best[0] == session.branches["b1"].speedup
    assert plain(nodes.result(session, session.branches["b1"])) in plain(ideas.row(session, "i1", 60))


async def test_enter_opens_the_source_from_any_list(past):
    async with cockpit(past, (80, 24)) as ui:
        await ui.press("4", "j", "enter")
        await ui.until(lambda: ui.board.active is ui.board.source and ui.board.source.node_id == "i7")
        await ui.press("escape", "b", "L")
        await ui.sees("came to be")
        await ui.press("g", "enter")
        first = ui.session.lineage(ui.session.best)[0].id
        await ui.until(lambda: ui.board.active is ui.board.source and ui.board.source.node_id == first)


async def test_the_cursor_follows_live_branches_until_it_is_moved(live):
    idea = live.idea("b1")
    first, second = live.branch(idea, synthetic.WRONG), live.branch(idea, synthetic.WRONG)

    async def after(*events):
        await live.file.append(*events)
        await ui.app.screen.catch_up()
        return ui.board.search.node_id

    async with cockpit(live.file.path, (80, 24)) as ui:
        assert await after(idea, first[0], *second[:2]) == second[0].id
        assert await after(*first[1:-1]) == second[0].id
        await ui.sees("following")
        await ui.press("g")
        assert await after(*second[2:]) == ui.board.search.keys[0]
        await ui.sees("F follow")
        await ui.press("F")
        await ui.until(lambda: ui.board.source.node_id == first[0].id)
        assert await after(first[-1]) == ui.session.best


async def test_a_message_leaves_the_gate_and_the_source_readable_at_80_by_24(live):
    await live.file.append(ev.StateChanged("waiting"), ev.GateChanged())
    async with KernelApp(live.file.path, Settings()).run_test(size=(80, 24), notifications=True) as pilot:
        ui = Cockpit(pilot)
        await ui.sees("waits for you", "#include")
        assert ui.board.source.page >= 10
        await ui.press("p")
        await ui.sees("seeds the next round")
        assert ui.app.screen.query_one("Toast").region.bottom <= ui.line_of("waits for you")
