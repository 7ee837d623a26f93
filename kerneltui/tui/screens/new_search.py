"""The forms that start a search: as `run`, `suite` or `optimize` does, or from a branch of another session."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from textual import on
from textual.widget import Widget
from textual.widgets import Input, Label

from kerneltui.control.create import inherited_demands
from kerneltui.hardware.targets import TARGETS
from kerneltui.problem.source import shipped_problems
from kerneltui.records.errors import InputError
from kerneltui.tui.base import app_of
from kerneltui.tui.feed import Feed
from kerneltui.tui.lines import Line, paragraphs
from kerneltui.tui.screens.dialog import choice_field, text_field
from kerneltui.tui.screens.start_form import FORWARD, TASKS, Request, StartDialog, split_sizes
from kerneltui.tui.views import status
from kerneltui.tui.widgets.choice import Choice
from kerneltui.tui.widgets.picker import Picker
from kerneltui.workload.source import shipped_workloads

VERBS = {"one problem": "run", "a suite": "suite", "a whole model": "optimize"}
SUBJECTS = {  # the label and the hint of what each command takes
    "run": ("Problem", "a shipped name, or a path"),
    "suite": ("Problems", "names, paths or folders, with commas"),
    "optimize": ("Workload", "a shipped name, or a file with get_model()"),
}


class NewSearchDialog(StartDialog):
    AUTO_FOCUS = "#problem"

    def __init__(self) -> None:
        super().__init__("New search")
        self._subject = text_field("Problem", "problem")
        self._problems = Picker(self._subject, "Shipped", False)

    def fields(self) -> Iterable[Widget]:
        yield choice_field("Search", "verb", list(VERBS))
        yield self._problems
        yield text_field("Blocks", "blocks", "", "the hot ones; or classes or paths, with commas")
        yield from self.model_fields()
        yield choice_field("Target", "target", ["auto", *TARGETS], self.usual()["target"])
        yield from self.demand_fields()
        yield text_field("Sizes", "sizes", "", "the file's; or rows=1..4096, cols=512")
        yield text_field("Also right at", "also", "", "other shapes: rows=1000; rows=7")
        yield from self.other_fields()

    def on_mount(self) -> None:
        self._fit_fields()

    @on(Choice.Changed)
    def _fit_fields(self) -> None:
        """Show what the chosen command takes. A workload has its own sizes, and trains or does not."""
        verb = VERBS[self.value("verb")]
        label, hint = SUBJECTS[verb]
        self._subject.query_one(Label).update(label)
        self._subject.query_one(Input).placeholder = hint
        self._problems.several = verb == "suite"
        self._problems.offer(shipped_workloads() if verb == "optimize" else shipped_problems())
        for name in ("blocks", "sizes", "also", "ray"):
            self.query_one(f"#{name}").query_ancestor(".field").display = (verb == "optimize") == (name == "blocks")
        tasks = [task for task in (FORWARD, *TASKS.values()) if verb != "optimize" or task != TASKS["backward"]]
        self.query_one("#task", Choice).offer(tasks)
        self.redraw()

    def request(self) -> Request:
        verb, (new, engine) = VERBS[self.value("verb")], self.shared(target=self.value("target"))
        given = self.parts("problem") if verb == "suite" else filter(None, [self.value("problem")])
        subjects = [os.path.expanduser(one) for one in given]  # noqa: PTH111  # a URL is no path
        if verb == "optimize":
            config = {name: value for name, value in new.config.items() if name != "backward"}
            new, engine = replace(new, config=config, remote=False), replace(engine, ray=None)
            return Request(verb, subjects, new, engine, self.parts("blocks"))
        sets, ranges = split_sizes(self.value("sizes"))
        problem = "".join(subjects) if verb == "run" else ""
        return Request(
            verb,
            subjects,
            replace(new, problem=problem, sets=sets, ranges=ranges, also=self.parts("also", ";")),
            engine,
        )

    async def accept(self) -> None:
        from kerneltui.suite.create import create_from_workload, create_suite
        from kerneltui.suite.detach import start_suite

        app, (verb, subjects, new, engine, blocks) = app_of(self), self.request()
        if not subjects:
            label, hint = SUBJECTS[verb]
            raise InputError(f"choose the {label.lower()}: {hint}")
        if any("://" in subject for subject in subjects):
            raise InputError("a problem from a URL is shown before it runs, so start it with the command above")
        if verb == "run":
            await self.start_search(new, engine)
            return
        if verb == "suite":
            path = await create_suite(subjects, new)
        else:
            path = await create_from_workload(subjects[0], new, blocks, engine.gpus)
        await start_suite(path, engine)
        await app.open_session(path)


class ForkDialog(StartDialog):
    def __init__(self, feed: Feed, branch: str) -> None:
        super().__init__(f"New search from {branch} of {feed.file.name}")
        self._origin: Path = feed.file.path
        self._branch = branch
        self._trusted = status.trusted(feed.file.path, feed.live)
        self._config = feed.live.config

    def usual(self) -> Mapping[str, Any]:
        return {**super().usual(), **inherited_demands(self._config)}

    def fields(self) -> Iterable[Widget]:
        if not self._trusted:
            yield choice_field("Run its code", "trust", ["no", "yes"])
        yield from self.model_fields()
        yield from self.demand_fields()
        yield text_field("Ranges", "sizes", "", "the session's; or rows=1..4096")
        yield from self.other_fields()

    def note(self, width: int) -> list[Line]:
        if self._trusted:
            said = paragraphs(f"{self._branch} is judged again on this machine, and seeds the search.", width, "muted")
        else:
            said = paragraphs(status.FOREIGN.format(name=self._origin.stem), width, "warn")
        return [*said, *super().note(width)]

    def request(self) -> Request:
        (new, engine), (sets, ranges) = self.shared(), split_sizes(self.value("sizes"))
        if sets:
            raise InputError(f"{sets[0]} is no range. Write NAME=LOW..HIGH, such as rows=1..4096")
        return Request("run", (), replace(new, ranges=ranges, origin=self._origin, origin_branch=self._branch), engine)

    async def accept(self) -> None:
        if not self._trusted and self.value("trust") != "yes":
            raise InputError("nothing runs until you set 'Run its code' to yes")
        request = self.request()
        await self.start_search(request.new, request.engine)
