"""The life of an engine: its lock, its watch for commands and signals, and how it ends.

`python -m kerneltui.control.engine_process SESSION OPTIONS` is the detached engine that `detach.start_engine` starts.
"""

import asyncio
import functools
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from kerneltui.bank.add import add_to_bank
from kerneltui.bank.pruned import list_pruned
from kerneltui.control.commands import require_own_budget, require_writable
from kerneltui.control.notify import Notifier
from kerneltui.policy.stopping import out_of_time
from kerneltui.policy.workbench import is_workbench
from kerneltui.records import events as ev
from kerneltui.records.errors import KerneltuiError
from kerneltui.search.disk_retry import DiskRetry
from kerneltui.search.engine import Ending, Engine
from kerneltui.search.journal import POLL_SECONDS, Journal, Listener, first_of
from kerneltui.search.options import EngineOptions, Turn
from kerneltui.search.services import Services
from kerneltui.settings.file import load_settings
from kerneltui.settings.local_state import keep_local_state
from kerneltui.store.file import SessionFile
from kerneltui.store.lock import engine_lock
from kerneltui.text import plural

WATCHED_SAMPLE_SECONDS, UNWATCHED_SAMPLE_SECONDS = 1.0, 4.0


def on_signals() -> asyncio.Event:
    """An event that Ctrl-C, SIGTERM and SIGHUP set from now on."""
    interrupted, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is respected
            loop.add_signal_handler(number, interrupted.set)
    return interrupted


async def run_engines(
    paths: Sequence[Path], options: EngineOptions, listener: Callable[[Path], Listener] | None = None
) -> list[Ending | KerneltuiError]:
    """Run sessions side by side until each ends, or until Ctrl-C or SIGTERM. One's fault costs no other."""
    interrupted, services = on_signals(), Services()
    runs = (run_engine(path, options, services, [listener(path)] if listener else [], interrupted) for path in paths)
    results = await asyncio.gather(*runs, return_exceptions=True)
    for result in results:
        if not isinstance(result, Ending | KerneltuiError):
            raise result
    return [result for result in results if isinstance(result, Ending | KerneltuiError)]


async def run_engine(
    path: Path,
    options: EngineOptions,
    services: Services,
    listeners: Sequence[Listener] = (),
    interrupted: asyncio.Event | None = None,
    turn: Turn | None = None,
) -> Ending:
    settings, interrupted = load_settings(), interrupted or asyncio.Event()
    async with await SessionFile.open(path) as file:
        require_writable(file)
        with engine_lock(path) as tell_readers:
            journal = Journal(file, await file.load(), listeners)
            if not turn and options.rejudge is None and options.stage != "judge":
                await require_own_budget(path, journal.session)
            keep_local_state(journal.session.id)
            await list_pruned(file, journal.session, journal.session.cuts)  # it may have been pruned elsewhere
            notifier = Notifier(journal.local_state.notify or settings.notify, file.name, ends=not turn)
            journal.listeners.append(notifier)
            file.attempt = DiskRetry(functools.partial(_tell_stall, journal, tell_readers), interrupted)
            await journal.record(ev.StateChanged("running", "starting", starting=True))
            ending = await _supervise(Engine(journal, options, settings, services, turn), interrupted)
        await notifier.close()
    return ending


def _tell_stall(journal: Journal, tell_readers: Callable[[str], None], why: str) -> None:
    """The session cannot hold this news, so it goes around the file."""
    tell_readers(why)
    for event in (ev.Noted(f"paused: {why}", "warning"), ev.Paused(why)) if why else ():
        for listener in journal.listeners:
            listener(journal.session, ev.RecordedEvent(journal.session.last_event, time.time(), event))


async def _supervise(engine: Engine, interrupted: asyncio.Event) -> Ending:
    """However the search ends, its work is wound up and the end is recorded."""
    journal = engine.journal
    ending = Ending("stopped", "error", "the engine was cancelled", 1)
    try:
        ending = await first_of(engine.search(), _follow(engine, interrupted), _feed_screens(engine))
    except (KerneltuiError, OSError) as error:
        ending = Ending.after(error)
    except Exception as error:
        ending = Ending.after(error)
        raise
    finally:
        await engine.branches.close()
        await journal.drain()
        await asyncio.gather(engine.requests.close(), engine.evaluator.close())
        if ending.state == "done" or ending.cause == "operator":
            await _bank_winner(journal)
        await journal.record(ev.StateChanged(ending.state, journal.scrub.text(ending.reason), cause=ending.cause))
    return ending


async def _follow(engine: Engine, interrupted: asyncio.Event) -> Ending:
    """Take in the operator's commands. Returns only to end the search early."""
    journal, session, turn = engine.journal, engine.session, engine.turn
    while not interrupted.is_set():
        while turn and turn.commands:
            await journal.record(turn.commands.pop(0))
        if turn and turn.stop:
            return Ending("done", *turn.stop)
        await journal.refresh()
        if session.stop_requested:
            return Ending("stopped", "operator", "stopped by the operator")
        if engine.options.rejudge is None and (stop := out_of_time(session, time.time())):
            return Ending("done", *stop)
        await journal.show()
        await engine.evaluator.pass_on_notes()
        await asyncio.sleep(POLL_SECONDS)
    return Ending("stopped", "signal", "interrupted")


async def _feed_screens(engine: Engine) -> NoReturn:
    """Replies as they are written, and the devices' readings. With nobody watching, less is kept."""
    sampled = 0.0
    while True:
        watched = await engine.journal.file.last_key() is not None
        if watched:
            await engine.requests.show_streams()
        if time.monotonic() - sampled >= (WATCHED_SAMPLE_SECONDS if watched else UNWATCHED_SAMPLE_SECONDS):
            sampled = time.monotonic()
            await engine.evaluator.sample()
        await asyncio.sleep(0.5)


async def _bank_winner(journal: Journal) -> None:
    session = journal.session
    best = session.branches.get(session.best or "")
    if not best or best.outdated or session.ideas[best.idea].origin == "bank":
        return
    if is_workbench(session):  # or its next run would meet the user's drafts, as the bank's
        return
    if session.config.independent:  # the search that it is compared with would start from its winner
        return
    try:
        if added := await add_to_bank(journal.file, session):
            await journal.note(f"the winning line joined your bank: {plural(len(added), 'new kernel')}")
    except (OSError, KerneltuiError) as error:
        await journal.note(f"the winner could not be added to your bank: {error}", "warning")


def main() -> None:
    options = msgspec.json.decode(sys.argv[2], type=EngineOptions)
    [result] = asyncio.run(run_engines([Path(sys.argv[1])], options))
    status, said = (result.status, result.reason) if isinstance(result, Ending) else (result.exit_status, str(result))
    print(said, file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
