"""Drives the app with Textual's Pilot, and reads its screen as text."""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager

from textual.events import Key
from textual.keys import _character_to_key, key_to_character

from kerneltui.settings.file import Settings
from kerneltui.tui.app import KernelApp

ENDLESS = ("_follow", "_take_keys_in_turn")  # the workers that last as long as their screen


async def eventually(condition, explain=lambda: "", seconds=60):
    """`condition` may be a coroutine function, as one that reads the session file is."""
    deadline = time.monotonic() + seconds
    while not (result := await condition() if inspect.iscoroutinefunction(condition) else condition()):
        assert time.monotonic() < deadline, f"it never came true\n{explain()}"
        await asyncio.sleep(0.02)
    return result


class Cockpit:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def board(self):
        return self.app.screen_stack[1].board

    @property
    def session(self):
        return self.app.feed.live

    def strips(self):
        return self.app.screen._compositor.render_strips()

    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips())

    def line_of(self, words):
        return next(y for y, line in enumerate(self.text().splitlines()) if words in line)

    async def until(self, condition, seconds=60):
        return await eventually(condition, self.text, seconds)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.text() for text in texts))

    async def loses(self, text):
        await self.until(lambda: text not in self.text())

    async def told(self, words):
        await self.until(lambda: any(words in note.message for note in self.app._notifications))

    async def press(self, *keys):
        """All at once, as a slow link delivers them. Returns when their actions have ended.

        What an action writes may show before that, while its dialog still takes the keys or its message is to come.
        """
        for key in keys:
            name = _character_to_key(key) if len(key) == 1 else key
            await self.app.on_event(Key(name, key if len(key) == 1 else key_to_character(key)))
        await self.app.typed.join()
        await self.until(lambda: all(one.name in ENDLESS or one.is_finished for one in self.app.workers), 280)

    async def laid_out(self):
        """A bar learns its height when it is first drawn, which moves the panes once more."""
        before = None
        while (places := [widget.region for widget in self.app.screen.query("*")]) != before:
            before = places
            for _ in range(2):  # each handles the messages that wait, and then does the layout that they asked for
                await self.pilot.pause(0)

    async def fill(self, **values):
        for name, value in values.items():
            field = await self.until(lambda name=name: self.app.screen.query(f"#{name}"))
            field.first().value = value

    async def select(self, node):
        self.board.search.reveal(node)
        await self.until(lambda: self.board.source.node_id == node)

    async def click_on(self, words):
        await self.laid_out()
        await self.sees(words)
        y = self.line_of(words)
        await self.pilot.click(offset=(self.text().splitlines()[y].index(words), y))


@asynccontextmanager
async def cockpit(path, size=(140, 40), **settings):
    async with KernelApp(path, Settings(**settings)).run_test(size=size) as pilot:
        driver = Cockpit(pilot)
        await driver.until(lambda: len(pilot.app.screen_stack) > 1)
        await (driver.until(lambda: driver.board.source.document.rows) if path else driver.sees("Sessions"))
        await driver.laid_out()
        yield driver
