import json
import shutil

from kerneltui import paths
from tests.tui import synthetic
from tests.tui.cockpit import cockpit


async def test_a_read_only_copy_is_stepped_through_and_never_changed(past, tmp_path):
    (folder := tmp_path / "shipped").mkdir()
    copy = shutil.copy(past, folder / "copy.ktui")
    copy.chmod(0o444)
    async with cockpit(copy) as ui:
        await ui.sees("18 branches", "read-only")
        for back, branches in ((2, 12), (1, 6)):
            await ui.press("comma")
            await ui.sees(f"◀ Round {back - 1}", f" {branches} branches ")
            assert ui.app.feed.readings["GPU 0"][-1].time == synthetic.START + 60 * back
        await ui.press("comma")
        await ui.told("first round")
        await ui.press("full_stop", "full_stop")
        await ui.sees("18 branches")
        await ui.press("x")
        await ui.told("read-only")
    assert copy.read_bytes() == past.read_bytes()
    assert list(folder.iterdir()) == [copy]


async def test_the_past_cannot_be_steered_and_the_present_goes_on(live):
    async with cockpit(live.file.path) as ui:
        await ui.press("comma")
        await ui.sees("6 branches still to come")
        await ui.press("x")
        await ui.told("earlier round")
        await live.round()
        await ui.sees("12 branches still to come")
        await ui.press("escape")
        await ui.sees("18 branches")


async def test_the_lineage_leads_to_the_tree(past):
    async with cockpit(past) as ui:
        line = ui.session.lineage(ui.session.best)
        await ui.press("L")
        await ui.sees(f"How {line[-1].id} came to be", f"{line[1].speedup / line[0].speedup - 1:+.0%}")
        await ui.press("g", "enter")
        await ui.until(lambda: ui.board.source.node_id == line[0].id)


async def test_copy_reaches_the_clipboard_and_a_file(past):
    async with cockpit(past) as ui:
        best = ui.session.branches[ui.session.best]
        await ui.press("y")
        await ui.told(str(file := paths.cache_dir() / "texts" / f"past-{best.id}-kernel.cu"))
        assert file.read_text() == ui.app.clipboard == await ui.app.feed.file.text(best.source.kernel)


async def test_export_does_not_overwrite_unasked(past, tmp_path):
    (out := tmp_path / "out.jsonl").write_text("mine")
    async with cockpit(past) as ui:
        await ui.press("o", "right", "right")
        await ui.sees("past.jsonl")
        await ui.fill(out=str(out))
        await ui.press("enter")
        assert "Overwrite to yes" in ui.app.screen.problem
        await ui.sees("exists.", "Choose")  # single words, since the path's length decides where the lines break
        assert out.read_text() == "mine"
        await ui.fill(force="yes")
        await ui.press("enter")
        await ui.told("Wrote")
    assert {json.loads(line)["model"] for line in out.read_text().splitlines()} == {"alpha", "beta"}


async def test_home_lists_searches_renames_deletes_and_opens(past, live, tmp_path):
    await synthetic.write(tmp_path / "shipped" / "classic.ktui")
    (paths.home() / "torn.ktui").write_bytes(b"not a session")
    async with cockpit(None) as ui:

        async def find(words):
            await ui.press("slash", *words, "enter")
            await ui.sees("1 session ")

        await ui.sees("4 sessions", "● running", "✓ done", "shipped", "✗ damaged")
        await find("torn")
        await ui.press("enter")
        await ui.told("torn")
        await find("running")
        await ui.press("x")
        await ui.told("live is running")
        await find("classic")
        await ui.press("r")
        await ui.told("ships with kerneltui")
        await find("past")
        await ui.press("r", *"live", "enter")
        await ui.sees("a session named live exists")
        await ui.fill(name="past-2")
        await ui.press("enter")
        await ui.loses("New name")
        await ui.press("enter")
        await ui.sees("past-2", "Correctness")
        await ui.press("H")
        await ui.sees("4 sessions")
        await find("past-2")
        await ui.press("x")
        await ui.sees("Delete past-2?")
        await ui.press("y")
        await ui.sees("No session matches")
    assert sorted(path.stem for path in paths.home().glob("*.ktui")) == ["live", "torn"]
