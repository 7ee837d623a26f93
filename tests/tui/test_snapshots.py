"""Every screen as text, at both sizes. UPDATE_SNAPSHOTS=1 rewrites them; read the diff before you commit it."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from kerneltui.records import events as ev
from kerneltui.tui.screens import home
from tests.tui import synthetic
from tests.tui.cockpit import cockpit, eventually

TOUR = [  # the keys that lead to each screen, and words that show it has arrived
    ("session", [], "#include"),
    ("diff", ["d", "2"], "against"),
    ("review", ["d", "1", "comma"], "still to come"),
    ("hint", ["escape", "i"], "Use it"),
    ("plan", ["escape", "w"], "Hold after ideas"),
    ("lineage", ["escape", "L"], "came to be"),
    ("ledger", ["escape", "A"], "By model"),
    ("export", ["escape", "o"], "Overwrite"),
    ("help", ["escape", "question_mark"], "undo the last"),
    ("home", ["escape", "H"], "of strongest"),
    ("new", ["n"], "attention"),
]


@pytest.mark.parametrize("size", [(80, 24), (200, 60)], ids=str)
async def test_every_screen(live, size, monkeypatch):
    monkeypatch.setattr(home, "time", SimpleNamespace(time=lambda: synthetic.START + 3600))
    monkeypatch.setattr(home, "__version__", "0.0")
    await live.round()
    steered = (ev.Pruned("i2"), ev.Promoted("b7"), ev.Hinted("Keep the row on chip"))
    await live.file.append(*steered, ev.StateChanged("waiting"), ev.GateChanged(), at=synthetic.START + 200)
    async with cockpit(live.file.path, size) as ui:
        for name, keys, words in TOUR:
            for key in keys:
                await ui.press(key)
                await ui.pilot.pause()
            await ui.sees(words)
            path = Path(__file__).with_name("snapshots") / f"{name}-{size[0]}x{size[1]}.txt"
            if os.environ.get("UPDATE_SNAPSHOTS"):
                await ui.pilot.pause(0.5)
                path.write_text(ui.text() + "\n")
            expected = path.read_text()
            await eventually(lambda: ui.text() + "\n" == expected, lambda: f"{path}\n{ui.text()}")  # noqa: B023
