"""Small modal screens. A form stays open with its text when what it asks for is refused."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, Label

from kerneltui.records.errors import InputError
from kerneltui.tui import keys
from kerneltui.tui.base import FAILURES, app_of
from kerneltui.tui.lines import Line, clean, paragraphs
from kerneltui.tui.views import status
from kerneltui.tui.widgets.choice import Choice
from kerneltui.tui.widgets.surface import Bar


class Dialog(ModalScreen[None]):
    BINDINGS = [
        *keys.bindings(keys.FORM[0]),
        Binding("enter", "accept", show=False),
        Binding("escape", "dismiss", show=False),
        Binding("down", "app.focus_next", show=False),
        Binding("up", "app.focus_previous", show=False),
    ]
    verb = "accept"

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self.problem = ""
        self._busy = False

    def fields(self) -> Iterable[Widget]:
        return ()

    def note(self, width: int) -> list[Line]:
        """What stands under the fields. It is drawn again when one changes."""
        return []

    def key_hints(self) -> Line:
        return status.key_hints({"enter": self.verb, "esc": "cancel"})

    async def accept(self) -> None:
        """Do what the dialog is for, or raise the reason why not."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Container(id="box") as box:
            box.border_title = Content(clean(self._title))
            yield from self.fields()
            yield Bar(self._foot)

    def _foot(self, width: int) -> list[Line]:
        keys_ = [("Working…", "warn")] if self._busy else self.key_hints()
        parts = [self.note(width), paragraphs(self.problem, width, "bad")[:4], [keys_]]
        lines = [line for part in parts if part for line in [[], *part]]
        return lines if self.query(".field") else lines[1:]

    def value(self, name: str) -> str:
        field = self.query_one(f"#{name}")
        assert isinstance(field, Input | Choice)
        return field.value.strip()

    def number(self, name: str) -> float | None:
        """A field's number, which may be written as 2M or 500k. None when it is empty."""
        text = self.value(name).lower().replace(",", "").lstrip("$")
        scale = {"k": 1e3, "m": 1e6}.get(text[-1:], 1)
        try:
            number = float(text[:-1] if scale > 1 else text) * scale if text else None
        except ValueError:
            raise InputError(f"{name.replace('_', ' ')} must be a number, not {self.value(name)!r}") from None
        return int(number) if number is not None and number.is_integer() else number

    def on_descendant_focus(self) -> None:
        for field in self.query(".field"):
            field.set_class(field.has_focus_within, "-focused")

    @on(Input.Changed)
    @on(Choice.Changed)
    def redraw(self) -> None:
        self.query_one(Bar).redraw()

    def show_problem(self, problem: str) -> None:
        self.problem = problem
        self.redraw()

    @on(Input.Submitted)
    def action_accept(self) -> None:
        if not self._busy:
            self._busy = True
            self.show_problem("")
            self.app.run_worker(self._accept())

    async def _accept(self) -> None:
        app = app_of(self)
        try:
            await self.accept()
        except FAILURES as error:
            self._busy = False
            if self.is_attached:
                self.show_problem(str(error))
            else:
                app.say(str(error), "warning")
        else:
            if self.is_attached and self.is_active:
                self.dismiss()


def text_field(label: str, name: str, value: object = "", hint: str = "") -> Widget:
    text = "" if value is None else f"{value:.15g}" if isinstance(value, float) else clean(str(value))
    field = Input(text, hint, id=name, compact=True)
    field.cursor_blink = False
    return Container(Label(label), field, classes="field")


def choice_field(label: str, name: str, options: Sequence[str], value: str | None = None) -> Widget:
    return Container(Label(label), Choice(options, value or options[0], name), classes="field")


def columns(*groups: Sequence[Widget]) -> Widget:
    return Container(*(Container(*group) for group in groups), classes="columns")


class Confirm(Dialog):
    BINDINGS = [Binding("y", "accept", show=False), Binding("n", "dismiss", show=False)]

    def __init__(self, title: str, question: str, verb: str, then: Callable[[], Awaitable[None]]) -> None:
        super().__init__(title)
        self.verb = verb
        self._question = question
        self._then = then

    def note(self, width: int) -> list[Line]:
        return paragraphs(self._question, width)

    async def accept(self) -> None:
        await self._then()
