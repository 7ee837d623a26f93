"""Regenerate screenshots/ from the recorded sessions: python scripts/screenshots.py

Needs rsvg-convert, the Fira Code font and Pillow. A picture from the middle of a search is the session folded
up to one of its events, with the readings of that moment.
"""

import argparse
import asyncio
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from kerneltui.records import events as ev
from kerneltui.records.session import Session
from kerneltui.settings.file import Settings
from kerneltui.store import catalog
from kerneltui.store.file import SessionFile
from kerneltui.tui.app import KernelApp
from kerneltui.tui.views.nodes import gain_over

ROOT = Path(__file__).parent.parent
PIXELS_A_CELL = 10


@dataclass
class Shot:
    name: str
    sessions: tuple[str, ...]  # the first of these that is recorded; none for the home screen
    size: tuple[int, int] = (140, 40)
    keys: tuple[str, ...] = ()
    midway: bool = False
    branch: Callable[[Session], str | None] = lambda session: session.best
    merit: Callable[[Session], float] | None = None  # chooses among the sessions, in place of their order


def improvement(session):
    """The branch that gained most over its parent by changing its code."""
    current = (b for b in session.branches.values() if b.kind != "tune" and not (b.pruned or b.outdated))
    changed = [b for b in current if gain_over(session, b, b.parent)]
    return max(changed, key=lambda b: gain_over(session, b, b.parent)).id if changed else session.best


def steps(session):
    """The ideas with a correct branch on the way to the best."""
    return len({branch.idea for branch in session.lineage(session.best) if branch.speedup}) if session.best else 0


SEARCHES = ("conv2d", "attention", "layernorm", "mlp_norm", "conv_relu_pool", "matmul_fp32", "matmul_fp16", "softmax")
SHOTS = [
    Shot("model", ("convnext",), (150, 36)),
    Shot("search", ("attention", "conv2d", "softmax"), (160, 45)),
    Shot("bank", ("softmax-bank",)),
    Shot("mid-search", ("attention", "softmax"), midway=True),
    Shot("ranges", ("add_rmsnorm", "decode_attention"), (200, 50)),
    Shot("wide", ("layernorm", "softmax"), (200, 60)),
    Shot("small", ("softmax",), (80, 24)),
    Shot("diff", ("attention", "softmax"), keys=("d",), branch=improvement),
    Shot("lineage", SEARCHES, (140, 30), ("L",), merit=steps),
    Shot("ledger", SEARCHES, (140, 30), ("A",), merit=steps),
    Shot("home", (), (154, 32)),
]


async def choose(shot, recorded):
    if not (names := [name for name in shot.sessions if name in recorded]):
        sys.exit(f"{shot.name}.png needs one of these in sessions/: {', '.join(shot.sessions)}")
    merits = {}
    for name in names if shot.merit else ():
        async with await SessionFile.open(recorded[name], writable=False) as file:
            merits[name] = shot.merit(await file.load())
    return max(names, key=lambda name: merits.get(name, 0))


async def busiest_moment(path):
    """The event in a late round after which the most branches of that round were in different stages."""
    async with await SessionFile.open(path, writable=False) as file:
        entries = await file.events()
        moments = [entry.number for entry in entries if isinstance(entry.event, ev.BranchJudged | ev.BranchBuilt)]

        async def score(number):
            session = await file.load(number)
            stages = {session.branches[branch].stage for round_ in session.rounds[-1:] for branch in round_.branches}
            return session.state == "running", len(stages) > 1, min(len(session.rounds), 4), len(stages), number

        return max([await score(number) for number in moments])[-1]


def liveliest(rows, height):
    """Where a page of a diff best mixes added, removed and unchanged code."""
    tones = [row.tone if row.text.strip()[:2] not in ("", "//") else None for row in rows]

    def mix(top):
        return min(tones[top : top + height].count(tone) for tone in ("added", "removed", ""))

    return max(range(len(rows)), key=mix, default=0)


async def capture(shot, path):
    app = KernelApp(path, Settings())
    async with app.run_test(size=shot.size) as pilot:
        await pilot.pause(1)
        if path and catalog.is_suite(path):
            await app.screen.catch_up()
            await pilot.pause(0.3)
            return app.export_screenshot()
        if shot.midway:
            await app.screen.travel(await busiest_moment(path))
        if path and (branch := shot.branch(app.feed.session)):
            app.screen.board.search.reveal(branch)
            await pilot.pause(0.3)
        await pilot.press(*shot.keys)
        await pilot.pause(1)
        if path and (source := app.screen_stack[1].board.source).tab == "kernel":  # past the includes
            starts = (n for n, line in enumerate(source.document.text.splitlines()) if "__global__" in line)
            source.scroll_rows(source.document.index_of(next(starts, 1)))
            await pilot.pause(0.3)
        elif path and source.tab == "diff":
            source.scroll_rows(liveliest(source.document.rows, source.page))
            await pilot.pause(0.3)
        return app.export_screenshot()


def to_png(svg, columns):
    # rsvg ignores textLength, so the font is sized to advance exactly one of Rich's 12.2-pixel cells.
    svg = svg.replace("font-size: 20px;", "font-size: 19.825px;")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
    svg = svg.replace("*&gt;", "*\u200c&gt;")  # Fira Code would join the end of a pointer cast into one glyph
    svg = re.sub(r"(?<=\d)x(?=[\dA-Fa-f])", "<tspan>x</tspan>", svg)  # and write 0x1F with a multiplication sign
    command = ["rsvg-convert", "--background-color", "#121212", "--width", str(max(960, columns * PIXELS_A_CELL))]
    png = subprocess.run(command, input=svg.encode(), capture_output=True, check=True).stdout
    return Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)


async def main(out):
    recorded = {path.stem: path for path in catalog.all_paths()}
    if not shutil.which("rsvg-convert"):
        sys.exit(
            "rsvg-convert was not found. Debian and Ubuntu have it in librsvg2-bin, and the font in fonts-firacode"
        )
    out.mkdir(exist_ok=True)
    for shot in SHOTS:
        name = await choose(shot, recorded) if shot.sessions else None
        picture = to_png(await capture(shot, recorded.get(name)), shot.size[0])
        picture.save(target := out / f"{shot.name}.png", optimize=True)
        print(f"{target.name}: {name or 'all sessions'}, {target.stat().st_size // 1000} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "screenshots")
    with tempfile.TemporaryDirectory() as empty:
        os.environ["KERNELTUI_HOME"] = empty  # the user's own sessions stay out of the pictures
        os.environ.pop("NO_COLOR", None)
        asyncio.run(main(parser.parse_args().out))
