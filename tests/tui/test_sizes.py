"""Ranges, peak memory and the strongest PyTorch on the screen."""

import pytest
from msgspec.structs import replace

from kerneltui import paths
from kerneltui.records import events as ev
from kerneltui.records.config import DEMANDS
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Rival
from kerneltui.records.verdict import SizeTiming
from kerneltui.tui.lines import measure, plain
from kerneltui.tui.screens.start_form import split_sizes
from kerneltui.tui.views import checks, status
from tests.tui import synthetic
from tests.tui.cockpit import cockpit

SPEEDUPS = {1: 1.0, 3: 2.0, 16: 4.0, 55: 8.0, 256: 8.0, 891: 4.0, 4096: 2.0, 16384: 1.0}
FORM = "torch.compile max-autotune + CUDA graphs"


@pytest.fixture
async def ranged():
    """The kernel's geometric mean is 283% of eager, and the strongest form's is 200%."""
    baseline = replace(synthetic.BASELINE, timed_sizes=tuple({"rows": rows} for rows in SPEEDUPS), peak_bytes=3 << 30)
    search = await synthetic.Search.create(paths.home() / "ranged.ktui", baseline=baseline, backward=True)
    shapes = tuple(SizeTiming({"rows": rows}, synthetic.correct(speedup).timing) for rows, speedup in SPEEDUPS.items())
    verdict = replace(synthetic.correct(8**0.5), shapes=shapes, peak_bytes=1 << 30, reference_peak_bytes=3 << 30)
    await search.round(1, 1)
    rivals = (Rival(FORM, 0.7, "", 1.4, (0.7,) * 8), Rival("SDPA math", None, "it is 3e-3 off"))
    await search.file.append(*search.branch(ev.IdeaAdded("i1", 0, "", "model"), verdict), ev.RivalsTimed(rivals))
    async with search.file:
        yield search


async def test_speedup_is_plotted_against_size_beside_peak_memory(ranged):
    session = await ranged.file.load()
    rows = [
        " ".join(plain(line).replace("━", "").replace("╸", "").split())
        for line in checks.describe(session, "b2", 60, 99)
    ]
    assert {"rows 1 3 16 55 256 891 4096 16384", "b2 1 GiB 33%", "eager 3 GiB 100%"} <= set(rows)
    assert {"1 1.40 ms 50% 100%", "55 0.175 ms 400% 800%"} <= set(rows)
    assert all(
        measure(line) <= width for width in range(26, 70, 3) for line in checks.describe(session, "b2", width, 9)
    )


async def test_the_header_names_the_strongest_or_says_that_it_is_not_measured(ranged):
    session = await ranged.file.load()

    def header(width):
        return " ".join(map(plain, status.header("ranged", session, False, width)))

    assert f"best 141% of {FORM} so far (283% of eager" in header(200)
    assert "best 141% of max-autotune+ so far (283% of eager" in header(80)
    session.strongest = None
    assert "best 283% of eager, strongest not measured" in header(80)


def test_the_form_tells_sizes_from_ranges():
    assert split_sizes("rows = 1..4096, kernel=(3, 3) cols=2**9,") == (
        ("kernel=(3, 3)", "cols=2**9"),
        ("rows = 1..4096",),
    )
    assert split_sizes(" ") == ((), ())


async def test_the_form_stays_open_with_the_reason_for_a_refusal(monkeypatch):
    asked = []

    async def refuse(new):
        asked.append(new)
        raise InputError("that is far enough")

    monkeypatch.setattr("kerneltui.control.create.create_session", refuse)
    async with cockpit(None, (80, 24)) as ui:
        await ui.press("n")
        await ui.fill(problem="softmax", sizes="rows=1..64, cols=8", also="rows=99; cols=3", seeds="a, b c")
        await ui.fill(task="with backward", precision="tf32", max_error="1e-4")
        await ui.press("enter")
        await ui.sees("that is far enough")
    [new] = asked
    assert (new.sets, new.ranges, new.also) == (("cols=8",), ("rows=1..64",), ("rows=99", "cols=3"))
    assert list(map(str, new.seeds)) == ["a", "b c"]
    assert [new.config.get(key) for key in DEMANDS] == ["tf32", 1e-4, None, True]
