"""The settings that a search may change on its way: width, models, budget and the gate."""

from collections.abc import Iterable, Sequence
from copy import copy

import msgspec
from textual import work
from textual.widget import Widget

from kerneltui.policy.plan import plan_next_round
from kerneltui.records import events as ev
from kerneltui.records.config import SearchConfig
from kerneltui.records.errors import InputError, KerneltuiError
from kerneltui.tui.base import app_of
from kerneltui.tui.feed import Feed
from kerneltui.tui.lines import Line, wrap
from kerneltui.tui.screens.dialog import Dialog, choice_field, columns, text_field
from kerneltui.tui.screens.hint import Send
from kerneltui.tui.views import status
from kerneltui.tui.widgets.picker import Picker, split_names

WIDTH = {"rounds": "Rounds", "ideas": "Ideas a round", "branches": "Branches an idea", "beam": "Seeds (beam)"}
BUDGET = {"max_usd": "Dollars", "max_tokens": "Tokens", "max_minutes": "Minutes"}


class SettingsDialog(Dialog):
    """The fields that a new search and a running one share."""

    _listed: str | None = None

    def endpoint(self) -> str:
        raise NotImplementedError

    def on_descendant_focus(self) -> None:
        """The endpoint is asked only when the operator comes to choose models."""
        if self.models.has_focus_within and self._listed != self.endpoint():
            self._listed = self.endpoint()
            self._list_models(self._listed)

    def models_field(self, names: Sequence[str]) -> Picker:
        self._known = names
        self.models = Picker(
            text_field("Models", "models", ", ".join(names), "none: the bank, and your kernels"), "Models", True
        )
        return self.models

    def number_fields(self, values: dict[str, object], hints: dict[str, object]) -> Widget:
        width = [text_field(label, name, values.get(name), str(hints.get(name, ""))) for name, label in WIDTH.items()]
        budget = [
            text_field(label, name, values.get(name), str(hints.get(name) or "no limit"))
            for name, label in BUDGET.items()
        ]
        return columns(width, [*budget, text_field("Gate", "gate", values.get("gate"), "auto, wait, 30")])

    def numbers(self) -> dict[str, object]:
        gate = self.value("gate").lower() or "auto"
        numbers: dict[str, object] = {name: self.number(name) for name in (*WIDTH, *BUDGET)}
        return numbers | {"gate": gate if gate in ("auto", "wait") else self.number("gate")}

    @work(exclusive=True)
    async def _list_models(self, base_url: str) -> None:
        """Offer the known models at once, and the endpoint's when it has answered."""
        settings = app_of(self).settings
        names = list(dict.fromkeys([*self._known, *settings.model, *settings.profiles]))
        self.models.offer(names, "asking the endpoint…")
        try:
            from kerneltui.llm.openai.endpoint import list_models

            names += await list_models(settings.resolve(["any"], base_url or None)[0])
        except KerneltuiError as error:
            self.models.offer(names, str(error))
        else:
            self.models.offer(list(dict.fromkeys(names)))


class PlanDialog(SettingsDialog):
    verb = "apply"
    AUTO_FOCUS = "#rounds"

    def __init__(self, feed: Feed, send: Send) -> None:
        super().__init__("Plan")
        self._feed = feed
        self._send = send
        self._trusted = status.trusted(feed.file.path, feed.live)
        self._config = feed.live.config  # only what the operator changes is sent, whatever others change meanwhile

    def fields(self) -> Iterable[Widget]:
        config = self._config
        yield self.number_fields(msgspec.structs.asdict(config), {})
        yield choice_field("Hold after ideas", "hold_ideas", ["no", "yes"], "yes" if config.hold_ideas else "no")
        yield self.models_field([spec.name for spec in config.models])

    def endpoint(self) -> str:
        own = [spec.base_url for spec in self._config.models if spec.base_url and self._trusted]
        return own[0] if own else ""  # a stranger's address must not get the key

    def _changes(self) -> dict[str, object]:
        wanted = self.numbers() | {"hold_ideas": self.value("hold_ideas") == "yes"}
        if empty := [WIDTH[name] for name in WIDTH if wanted[name] is None]:
            raise InputError(f"{empty[0]} needs a number")
        return {name: value for name, value in wanted.items() if value != getattr(self._config, name)}

    def _changed_config(self) -> SearchConfig:
        try:
            return self._feed.live.config.changed(self._changes())
        except msgspec.ValidationError as error:
            raise InputError(str(error)) from None

    def note(self, width: int) -> list[Line]:
        session = copy(self._feed.live)
        try:
            session.config = self._changed_config()
        except InputError:
            return [[]]
        summary = status.plan_summary(session, plan_next_round(session))
        return wrap([(f"Round {len(session.rounds)}: ", "bold"), *summary], width)

    async def accept(self) -> None:
        from kerneltui.control.models import require_prices
        from kerneltui.control.resume import set_models

        changes, config, names = self._changes(), self._changed_config(), split_names(self.value("models"))
        if names != [spec.name for spec in self._config.models]:
            if not self._trusted:
                raise InputError("this session is someone else's: start it first, which asks, or start a new one")
            await set_models(self._feed.file, names)
        if "max_usd" in changes:
            require_prices((await self._feed.file.load()).config.models, config.max_usd)
        if changes:
            await self._send(ev.Configured(changes))
