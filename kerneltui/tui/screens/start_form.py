"""What the forms that start a search share. Each flag of the command line is a field, and the form shows that line."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from textual.widget import Widget

from kerneltui.control import create, detach
from kerneltui.control.command_line import command_line
from kerneltui.control.models import Price
from kerneltui.hardware.targets import CPU
from kerneltui.policy.pending import Stage
from kerneltui.records.config import SearchConfig, Strategy
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.records.hardware import LanguageName
from kerneltui.records.problem import Precision
from kerneltui.search.options import EngineOptions
from kerneltui.tui import terminal
from kerneltui.tui.base import app_of, explained
from kerneltui.tui.lines import Line, paragraphs
from kerneltui.tui.screens.dialog import choice_field, columns, text_field
from kerneltui.tui.screens.plan import SettingsDialog
from kerneltui.tui.views import status
from kerneltui.tui.widgets.picker import split_names

AUTO = "auto"  # the language of the seed, the settings or the target
FORWARD, TASKS = "forward", {"backward": "with backward", "frozen": "frozen weights"}
EFFORT = {"repairs": "Repairs", "tune": "Tunings a round", "timeout": "Seconds a branch"}
ENDS = {"plateau": "Plateau", "near_limit": "Limit"}
UNITS = {"plateau": " flat rounds end it", "near_limit": " (0.9: end at 90%)"}
SWITCHES = {"fresh": "Without the bank", "hold_ideas": "Hold after ideas"}
COMMAND_LINES = 3
_BETWEEN_SIZES = re.compile(r"[,;\s](?=\w+\s*=)")


class Request(NamedTuple):
    verb: str
    subjects: Sequence[str]
    new: create.NewSearch
    engine: EngineOptions
    blocks: Sequence[str] = ()


def split_sizes(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The texts for `--set` and for `--range`, from one list of both."""
    parts = [part for piece in _BETWEEN_SIZES.split(text) if (part := piece.strip(",; "))]
    return tuple(part for part in parts if ".." not in part), tuple(part for part in parts if ".." in part)


class StartDialog(SettingsDialog):
    verb = "start"
    BINDINGS = [("ctrl+y", "copy_command")]

    def usual(self) -> Mapping[str, Any]:
        """What each setting is where no flag gives it."""
        defaults = msgspec.structs.asdict(SearchConfig(CPU.name)) | {"target": "auto"}
        return defaults | app_of(self).settings.search

    def request(self) -> Request:
        """Raises InputError for a field that cannot be read."""
        raise NotImplementedError

    def model_fields(self) -> Iterable[Widget]:
        settings = app_of(self).settings
        yield text_field("Name", "name", "", "after the problem")
        yield text_field("Endpoint", "base_url", settings.base_url, "OpenAI; the key is in OPENAI_API_KEY")
        yield self.models_field(settings.model)
        yield self.number_fields(settings.search, dict(self.usual()))

    def demand_fields(self) -> Iterable[Widget]:
        usual = self.usual()
        task = next((label for name, label in TASKS.items() if usual[name]), FORWARD)
        yield choice_field("Language", "language", [AUTO, *get_args(LanguageName)])
        yield choice_field("Task", "task", [FORWARD, *TASKS.values()], task)
        yield choice_field("Precision", "precision", get_args(Precision), usual["precision"])
        yield text_field("Error at most", "max_error", "", str(usual["max_error"] or "the grade's"))

    def other_fields(self) -> Iterable[Widget]:
        usual = self.usual()
        yield text_field("Your kernels", "seeds", "", "folders to start from, with commas")
        yield text_field("Hints", "hints", "", "ideas for round 0, with | between them")
        yield choice_field("Strategy", "strategy", get_args(Strategy), usual["strategy"])
        for name, label in SWITCHES.items():
            yield choice_field(label, name, ["no", "yes"], "yes" if usual[name] else "no")
        effort, ends = (
            [text_field(label, name, "", f"{usual[name]:g}{UNITS.get(name, '')}") for name, label in group.items()]
            for group in (EFFORT, ENDS)
        )
        yield columns(effort, [*ends, text_field("Price", "price", "", "$ a million: 3,15")])
        yield text_field("GPUs", "gpus", "", "an idle card; or 0,1")
        yield text_field("Ray cluster", "ray", "", "none; or its address")
        yield text_field("Notify", "notify", "", app_of(self).settings.notify or "a command, run when it needs you")
        yield choice_field("Stage", "stage", ["both", *get_args(Stage)])

    def endpoint(self) -> str:
        return self.value("base_url")

    def parts(self, name: str, between: str = ",") -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, self.value(name).split(between))))

    def shared(self, **more: object) -> tuple[create.NewSearch, EngineOptions]:
        """From the fields above. It holds only what differs from the settings, as a typed command would."""
        settings, usual = app_of(self).settings, self.usual()
        config = more | {name: self.value("task") == label for name, label in TASKS.items()}
        config |= {name: self.value(name) for name in ("precision", "strategy")}
        config |= self.numbers() | {name: self.number(name) for name in ("max_error", *EFFORT, *ENDS)}
        config |= {name: self.value(name) == "yes" for name in SWITCHES}
        if not self.value("gate"):
            del config["gate"]
        config = {name: value for name, value in config.items() if value not in (None, usual[name])}
        config |= {} if self.value("language") == AUTO else {"language": self.value("language")}
        models, url = tuple(split_names(self.value("models"))), self.value("base_url")
        if not all(card.isdecimal() for card in self.parts("gpus")):
            raise InputError(f"GPUs must be card numbers, such as 0,1, not {self.value('gpus')!r}")
        stage = next((stage for stage in get_args(Stage) if stage == self.value("stage")), None)
        engine = EngineOptions(tuple(dict.fromkeys(map(int, self.parts("gpus")))), self.value("ray") or None, stage)
        new = create.NewSearch(
            name=self.value("name"),
            models=None if models == settings.model else () if models == (create.NO_MODEL,) else models,
            base_url=None if url == settings.base_url else url or None,
            price=self._price(),
            config=config,
            seeds=tuple(Path(seed).expanduser() for seed in self.parts("seeds")),
            hints=self.parts("hints", "|"),
            notify=self.value("notify"),
            stage=stage,
            remote=bool(engine.ray),
        )
        return new, engine

    def _price(self) -> Price | None:
        if not (text := self.value("price")):
            return None
        if not (found := re.fullmatch(r"\$?(\d*\.?\d+)\s*,\s*\$?(\d*\.?\d+)", text)):
            raise InputError(f"the price must be dollars a million tokens in and out, such as 3,15, not {text!r}")
        return float(found[1]), float(found[2])

    def note(self, width: int) -> list[Line]:
        try:
            lines = paragraphs(f"$ {command_line(*self.request())}", width, "info")
        except InputError as error:
            lines = [] if str(error) == self.problem else paragraphs(str(error), width, "warn")
        return lines if len(lines) <= COMMAND_LINES else [*lines[: COMMAND_LINES - 1], [("…", "info")]]

    def key_hints(self) -> Line:
        return status.key_hints({"enter": self.verb, "↑↓": "fields", "ctrl+y": "copy the command", "esc": "cancel"})

    @explained
    async def action_copy_command(self) -> None:
        await terminal.copy(app_of(self), text := command_line(*self.request()))
        app_of(self).say(f"Sent to the clipboard: {text}")

    async def start_search(self, new: create.NewSearch, engine: EngineOptions) -> None:
        app = app_of(self)
        path = await create.create_session(new)
        try:
            await detach.start_engine(path, engine, until_measured=True)
        except KerneltuiError:
            await create.discard_if_unmeasured(path)
            raise
        await app.open_session(path)
