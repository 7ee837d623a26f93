"""What every screen shares: the palette, the keys, messages, and errors that become messages."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from textual import events
from textual.app import App
from textual.message_pump import MessagePump
from textual.notifications import SeverityLevel
from textual.timer import Timer
from textual.widget import Widget

from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.settings.file import Settings
from kerneltui.tui.keys import Keymap
from kerneltui.tui.lines import clean_lines
from kerneltui.tui.palette import THEME, Palette
from kerneltui.tui.suite_feed import SuiteFeed

FAILURES = (KerneltuiError, OSError, sqlite3.Error)
"""What a command may meet, and the screen must outlive."""
MESSAGE_SECONDS = 3.0  # and more for a long one
_DRAIN_SECONDS, _DRAIN_LOOKS = 1.0, 15  # between looks at a widget that is busy with a key, and the most of them

W = TypeVar("W", bound=Widget)
P = ParamSpec("P")


class BaseApp(App[str]):
    def __init__(self, settings: Settings) -> None:
        colourless = bool(os.environ.get("NO_COLOR"))
        if not colourless:
            os.environ.pop("NO_COLOR", None)  # an empty value does not count, but Textual would take it
        super().__init__(ansi_color=colourless or None)
        self.settings = settings
        self.keymap = Keymap(settings.keys)
        self.editing = False
        self.suite: SuiteFeed | None = None  # on the screen, or that which the session on it was opened from
        self.typed: asyncio.Queue[events.Event] = asyncio.Queue()
        self._last_key = 0.0
        self._lapse: Timer | None = None  # of the message that shows
        self.animation_level = "none"
        self.register_theme(THEME)
        if settings.theme and settings.theme not in self.available_themes:
            themes = ", ".join(sorted(self.available_themes))
            raise InputError(f"the settings file names the theme {settings.theme!r}. The themes are: {themes}")
        self.theme = "ansi-dark" if colourless else settings.theme or THEME.name
        self.palette = Palette(self.current_theme, colourless)

    @property
    def last_key(self) -> float:
        """Time in an editor counts as typing, so that a gate does not close on it."""
        return time.time() if self.editing else self._last_key

    async def on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.Key | events.Paste) or event.is_forwarded:
            await super().on_event(event)
            return
        if isinstance(event, events.Paste):
            event.text = "\n".join(clean_lines(event.text.replace("\r\n", "\n").replace("\r", "\n")))
        self._last_key = time.time()
        self.typed.put_nowait(event)

    def on_load(self) -> None:
        self.run_worker(self._take_keys_in_turn())

    async def _take_keys_in_turn(self) -> None:
        """A slow link delivers keys in bursts. Each must meet the screen as the one before left it:
        otherwise the letters of a hint would run as commands while its box opens."""
        while True:
            event = await self.typed.get()
            try:
                await super().on_event(event)
                # The key rises to the app, then what its action posted does.
                for _ in range(2 if event.is_forwarded else 1):
                    for node in (self.focused or self.screen).ancestors_with_self:
                        await _drained(node)
            finally:  # a key may end the app, and this worker with it
                self.typed.task_done()

    def say(self, text: str, severity: SeverityLevel = "information") -> None:
        self._drop_message()
        timeout = MESSAGE_SECONDS + len(text) / 20
        self.notify("\n".join(clean_lines(text)[:8]), severity=severity, timeout=timeout, markup=False)
        self._lapse = self.set_timer(timeout, self._drop_message)

    def _drop_message(self) -> None:
        """Textual does not always paint over one that has gone, so the whole screen is painted again."""
        self.clear_notifications()
        if self._lapse:
            self._lapse.stop()
            self._lapse = None
            for screen in self.screen_stack[-1:]:
                self.call_later(screen.refresh, layout=True)

    async def open_session(self, path: Path | None) -> None:
        """Show a session or a suite, or with None the home screen."""
        raise NotImplementedError


async def _drained(node: MessagePump) -> None:
    """Wait until it has handled the messages that it holds. One that is closing may never say so.

    One that is only slow is waited for, since builds may take every core. One that hangs must not keep the keys.
    """
    done = asyncio.Event()
    for _ in range(_DRAIN_LOOKS if node.call_later(done.set) else 0):
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), _DRAIN_SECONDS)
        if done.is_set() or not node.is_running:
            return


def app_of(widget: Widget) -> BaseApp:
    return cast(BaseApp, widget.app)


def explained(action: Callable[Concatenate[W, P], Awaitable[Any]]) -> Callable[Concatenate[W, P], None]:
    """Make an action run beside the screen, and say why when it cannot be done."""

    @wraps(action)
    def start(widget: W, /, *args: P.args, **kwargs: P.kwargs) -> None:
        async def run() -> None:
            try:
                await action(widget, *args, **kwargs)
            except FAILURES as error:
                app.say(str(error), "warning")

        app = app_of(widget)
        app.run_worker(run())

    return start
