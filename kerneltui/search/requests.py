"""One request to a model: within the budget, recorded before and after, and paid for once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec

from kerneltui.llm.interface import CapReachedError, Model, ModelError, Reply, ReplyLostError, RequestFailedError
from kerneltui.llm.parsing.replies import ReplyError
from kerneltui.llm.prices import estimate_usage
from kerneltui.policy.budget import lost_usage
from kerneltui.records import events as ev
from kerneltui.records.base import Record
from kerneltui.records.errors import InputError
from kerneltui.records.models import ModelSpec, Prompt, Usage
from kerneltui.search.journal import Journal
from kerneltui.search.options import EngineOptions, Turn
from kerneltui.search.reservations import Claim, Reservation, Reservations
from kerneltui.settings.file import Settings
from kerneltui.settings.local_state import reachable

Digest = Callable[[ModelSpec, Reply], Awaitable[Sequence[ev.Event]]]  # a reply's events; raises ReplyError
Refuse = Callable[[str], Sequence[ev.Event]]  # the events of a request that gave nothing usable

PAID_TRIES = 4  # for a reply that keeps getting lost
_COMMAND_UNSEEN = (
    "{name} is a command, so the budget counts only its prompt and what it prints. Whatever else it spends is not seen"
)
_OVERRUN = (
    "{name} billed more than was reserved for a request: it ignores the output cap, adds to the prompt or costs more "
    "than its known price. Later requests reserve for that, but those in flight may pass the budget"
)


@dataclass(eq=False, kw_only=True)
class _Job(Claim):
    digest: Digest
    refuse: Refuse
    lost_replies: int = 0


class _Again(Record):
    wait: float  # seconds


class _Outage(Record):
    cause: str


class ModelRequests:
    """The engine's only way to a model. Every request is recorded before it leaves, with what it has reserved."""

    def __init__(
        self,
        journal: Journal,
        options: EngineOptions,
        settings: Settings,
        connect: Callable[[ModelSpec], Model],
        turn: Turn | None = None,
    ) -> None:
        self._journal, self._options, self._settings, self._connect = journal, options, settings, connect
        self._models: dict[bytes, Model] = {}
        self._reservations = Reservations(journal.session, turn)
        self._streams: dict[str, str] = {}  # text that screens have not seen yet
        self._warnings: set[str] = set()
        self.outage = ""  # why no model can answer, in a run with nobody to wait for

    @property
    def blocked(self) -> bool:
        """Whether no request can start in this run, as things stand."""
        session = self._journal.session
        no_model = self._options.stage == "judge" or not session.config.models
        return no_model or bool(self.outage or self.out_of_budget)

    @property
    def out_of_budget(self) -> str | None:
        """Why the budget allows no further request, or None while it does."""
        return self._reservations.out_of_budget

    async def ask(
        self, choose: Callable[[], ModelSpec], prompt: Prompt, branch: str | None, digest: Digest, refuse: Refuse
    ) -> None:
        """Ask until there is an outcome to record, unless asking becomes blocked. An outage pauses the search.

        Each try that may be billed is a request of its own, with its own reservation.
        """
        journal, job = self._journal, _Job(choose, prompt, branch, digest=digest, refuse=refuse)
        while reservation := await self._wait_for_turn(job):
            match await self._request(job, reservation):
                case None:
                    return
                case _Again(wait):
                    await asyncio.sleep(wait)
                case _Outage(cause) if self._options.headless or self._options.stage:
                    self.outage = self.outage or cause
                    journal.wake()
                case _Outage(cause) if not journal.session.paused:
                    await journal.record(ev.Paused(cause))

    async def _wait_for_turn(self, job: _Job) -> Reservation | None:
        """None when asking is blocked."""
        journal, reservations = self._journal, self._reservations
        reservations.waiting.add(job)
        try:
            while not self.blocked:
                if not journal.session.paused and (reservation := reservations.reserve(job)):
                    return reservation
                if not self.blocked:
                    await journal.changed.wait()
            return None
        finally:
            reservations.waiting.discard(job)
            journal.wake()  # the others that wait may have been waiting for this one

    async def _request(self, job: _Job, reservation: Reservation) -> _Again | _Outage | None:
        """One try. Returns None when the job has its outcome. However it ends, its reservation is released."""
        journal, spec, prompt = self._journal, reservation.spec, job.prompt
        request, so_far, billable = journal.new_id("r"), "", False

        def on_text(text: str) -> None:
            nonlocal so_far
            so_far = self._streams[request] = text

        def on_billable(now: bool) -> None:
            nonlocal billable
            billable = now

        try:
            model = self._model(spec)
            texts = await journal.file.put_text(prompt.system), await journal.file.put_text(prompt.user)
            if reservation.cap and spec.api == "command":
                await self._warn_once(_COMMAND_UNSEEN.format(name=spec.name))
        except BaseException as error:
            self._release(job)
            if isinstance(error, InputError):
                return _Outage(journal.scrub.text(str(error)))
            raise
        number = len(journal.session.rounds) - 1
        asked = ev.Asked(request, prompt.task, number, spec.name, *texts, job.branch, reserved=reservation.usage)
        result: Reply | ModelError
        try:
            await journal.record(asked)
            result = await model.ask(prompt, on_text, reservation.cap, on_billable)
        except asyncio.CancelledError:
            usage = _unknown_bill(reservation, estimate_usage(spec, prompt, so_far)) if billable else Usage()
            await journal.protect(self._land(job, ev.Answered(request, "", usage, "cancelled", interrupted=True)))
            raise
        except ModelError as error:
            result = error
        return await journal.protect(self._settle(job, request, reservation, result))

    async def _settle(
        self, job: _Job, request: str, reservation: Reservation, result: Reply | ModelError
    ) -> _Again | _Outage | None:
        """A reply is recorded together with what follows from it, so that a resume finds both or neither."""
        journal, text, why = self._journal, "", ""
        usage = result.usage if result.bill_known else _unknown_bill(reservation, result.usage)
        overran = reservation.cap and _passes(usage, reservation.usage)
        if overran or (result.bill_known and isinstance(result, Reply | CapReachedError)):
            self._reservations.learn(job, usage)
        if overran:
            await self._warn_once(_OVERRUN.format(name=reservation.spec.name))
        if isinstance(result, ReplyLostError):
            job.lost_replies += 1
            result = result.final if job.lost_replies % PAID_TRIES == 0 else result

        if isinstance(result, Reply):
            text = await journal.file.put_text(result.text)
            try:
                events = await job.digest(reservation.spec, result)
            except ReplyError as error:
                why = str(error)
            else:
                await self._land(job, ev.Answered(request, text, usage), *events)
                return None
        why = why or journal.scrub.text(str(result))

        cut_off = result.cut_off if isinstance(result, Reply) else isinstance(result, CapReachedError)
        following: _Again | _Outage
        if cut_off and reservation.cap and reservation.lowered and usage.output_tokens >= 0.9 * reservation.cap:
            job.cut_at, following = reservation.cap, _Again(0)
            why = f"the reply reached its share of the budget, {reservation.cap:,} tokens"
        elif isinstance(result, Reply | RequestFailedError):
            why += ". It was cut off at the output limit: raise max_output_tokens" * cut_off
            await self._land(job, ev.Answered(request, text, usage, why), *job.refuse(why))
            return None
        else:
            following = _Again(result.wait) if isinstance(result, ReplyLostError) else _Outage(why)
        await self._land(job, ev.Answered(request, text, usage, why, interrupted=True))
        return following

    async def _land(self, job: _Job, answer: ev.Answered, *events: ev.Event) -> None:
        self._streams.pop(answer.request, None)
        await self._journal.record(answer, *events)
        await self._journal.file.set_stream(answer.request, None)
        self._release(job)

    def _release(self, job: _Job) -> None:
        self._reservations.release(job)
        self._journal.wake()

    async def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            await self._journal.note(text, "warning")

    def _model(self, spec: ModelSpec) -> Model:
        whole = reachable(spec, self._journal.session.id, self._settings)
        if (key := msgspec.json.encode(whole)) not in self._models:
            self._journal.scrub.learn(whole)
            self._models[key] = self._connect(whole)
        return self._models[key]

    async def close_lost_requests(self) -> None:
        """Account for the requests that were in flight when an earlier engine was killed."""
        for request, record in list(self._journal.session.requests.items()):
            if not record.answered:
                why = "the engine ended before the reply"
                await self._journal.record(ev.Answered(request, "", lost_usage(record), why, interrupted=True))
                await self._journal.file.set_stream(request, None)

    async def show_streams(self) -> None:
        for request in list(self._streams):
            if text := self._streams.pop(request, ""):
                await self._journal.file.set_stream(request, text)

    async def close(self) -> None:
        for model in self._models.values():
            await model.close()


def _unknown_bill(reservation: Reservation, seen: Usage) -> Usage:
    """A server may bill reasoning that it never showed, and may go on after we hang up. A budget assumes the worst."""
    return reservation.usage if reservation.cap and seen.tokens <= reservation.usage.tokens else seen


def _passes(usage: Usage, reserved: Usage) -> bool:
    dearer = reserved.cost_usd is not None and (usage.cost_usd or 0.0) > reserved.cost_usd * (1 + 1e-9)
    return dearer or usage.tokens > reserved.tokens
