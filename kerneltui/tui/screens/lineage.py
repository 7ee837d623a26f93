"""The lineage of a branch, as a list whose rows lead to the tree."""

from kerneltui.records.session import Session
from kerneltui.tui.lines import Line, clip, measure, wrap
from kerneltui.tui.screens.sheet import Sheet
from kerneltui.tui.views import lineage, status, table
from kerneltui.tui.widgets.pane import ListPane

STORY = 7  # the most lines for the reasoning behind the step under the cursor


class LineagePane(ListPane):
    def __init__(self, session: Session, branch: str) -> None:
        super().__init__(f"How {branch} came to be")
        self._steps = lineage.steps(session, branch)
        self.keys = [step.id for step in session.lineage(branch)]
        self._ideas = [session.ideas[session.branches[key].idea] for key in self.keys]
        self._longest = max(len(idea.title) + len(idea.rationale) for idea in self._ideas)
        self.cursor = len(self.keys) - 1

    def titles(self, width: int) -> list[Line]:
        return [table.header(lineage.COLUMNS, width)]

    def row(self, index: int, width: int) -> Line:
        return table.row(lineage.COLUMNS, self._steps[index], width)

    def trailer(self, width: int) -> list[Line]:
        idea = self._ideas[self.cursor]
        story = wrap([(f"{idea.title.rstrip('.')}. ", "bold"), (idea.rationale[:2000], "muted")], max(width, 20))
        room = min(STORY, self._longest // max(width - 10, 10) + 1)  # the same for every step, so nothing jumps
        if len(story) > room:
            story[room - 1] = clip([*story[room - 1], *story[room]], measure(story[room - 1]))
        return [[], *story, *[[]] * room][: room + 1]

    def footing(self) -> Line:
        return status.key_hints({"enter": "go to the branch", "esc": "close"})


def lineage_sheet(session: Session, branch: str) -> Sheet:
    return Sheet(LineagePane(session, branch), 150)
