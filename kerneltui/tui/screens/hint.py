"""The box in which the operator writes an idea or a standing rule, or changes a held idea."""

from collections.abc import Awaitable, Callable, Iterable

from textual.widget import Widget
from textual.widgets import TextArea

from kerneltui.records import events as ev
from kerneltui.records.session import Idea, Session
from kerneltui.tui import keys, terminal
from kerneltui.tui.base import app_of, explained
from kerneltui.tui.lines import Line, clean_lines, paragraphs
from kerneltui.tui.screens.dialog import Dialog, choice_field
from kerneltui.tui.views import status

Send = Callable[[ev.Command], Awaitable[None]]
ON_BEST, STANDING = "on the best", "as a standing rule"


class TextDialog(Dialog):
    BINDINGS = keys.bindings(keys.FORM[1])

    def __init__(self, title: str, text: str, placeholder: str, send: Send) -> None:
        super().__init__(title)
        self.send = send
        self.box = TextArea(
            "\n".join(clean_lines(text)), compact=True, placeholder=placeholder, highlight_cursor_line=False
        )
        self.box.cursor_blink = False

    def fields(self) -> Iterable[Widget]:
        yield self.box

    def key_hints(self) -> Line:
        keymap = app_of(self).keymap
        labels = {keymap["accept"]: self.verb, keymap["editor"]: "$EDITOR", "tab": "next field", "esc": "cancel"}
        return status.key_hints(labels)

    @explained
    async def action_editor(self) -> None:
        text = await terminal.edit(app_of(self), terminal.scratch_file("hint.md", self.box.text))
        self.box.load_text("\n".join(clean_lines(text)))


class HintDialog(TextDialog):
    verb = "inject"

    def __init__(self, session: Session, branch: str | None, send: Send) -> None:
        super().__init__("Inject an idea", "", "What should the next round try? It is passed on word for word.", send)
        self._session = session
        self._places = {f"on {branch}": branch} if branch else {}

    def fields(self) -> Iterable[Widget]:
        yield self.box
        yield choice_field("Use it", "place", [*self._places, ON_BEST, STANDING])

    def note(self, width: int) -> list[Line]:
        if not self._session.config.models:
            return paragraphs("This search has no model, so the idea will wait for one.", width, "warn")
        standing = self.value("place") == STANDING
        words = "It goes into every prompt from now on." if standing else "It becomes an idea of the next round."
        return paragraphs(words, width, "muted")

    async def accept(self) -> None:
        place = self.value("place")
        await self.send(ev.Hinted(self.box.text.strip(), self._places.get(place), place == STANDING))


class IdeaDialog(TextDialog):
    verb = "save"

    def __init__(self, idea: Idea, send: Send) -> None:
        super().__init__(f"Edit {idea.id}", f"{idea.title}\n\n{idea.rationale}", "", send)
        self._idea = idea

    def note(self, width: int) -> list[Line]:
        return paragraphs("The first line is the title, and the rest is the reasoning.", width, "muted")

    async def accept(self) -> None:
        title, _, rationale = self.box.text.strip().partition("\n")
        await self.send(ev.IdeaEdited(self._idea.id, title.strip(), rationale.strip()))
