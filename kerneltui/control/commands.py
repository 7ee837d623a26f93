"""The operator's commands: whether one applies, and sending it. The fold holds what each one does."""

from pathlib import Path

import msgspec

from kerneltui.bank.pruned import list_pruned
from kerneltui.llm.keys import scrub
from kerneltui.policy.budget import is_limited
from kerneltui.policy.workbench import is_workbench
from kerneltui.records import events as ev
from kerneltui.records.config import DEMANDS, SearchConfig
from kerneltui.records.errors import InputError
from kerneltui.records.ranking import pruned_by
from kerneltui.records.session import Session
from kerneltui.store.catalog import is_shipped
from kerneltui.store.file import SessionFile
from kerneltui.store.suites import suite_of

MAX_TEXT = 100_000  # characters of a hint or an edited idea, and of all standing rules together
_FIXED = ("target", *DEMANDS)  # verdicts would no longer compare


def refusal(session: Session, command: ev.Command) -> str | None:
    """Why a command does not apply, or None when it does."""
    match command:
        case ev.Promoted(str()) | ev.Hinted(on=str()) if session.config.independent:
            return "in best-of-n no attempt builds on a branch. To search on from one: kerneltui run --from NAME:ID"
        case ev.Pruned(node):
            return _missing(session, node) or _pruned(session, node, "already pruned")
        case ev.Restored(node):
            return _missing(session, node) or _restore_refusal(session, node)
        case ev.Promoted(branch) if _pruned_as_copy(session, branch):
            return None
        case ev.Promoted(branch):
            return _seed_refusal(session, branch) or _promoted(session, branch)
        case ev.Hinted(text, on, standing):
            if why := hint_refusal(text):
                return why
            if standing and len(text) + sum(len(rule.text) for rule in session.rules.values()) > MAX_TEXT:
                return f"the standing rules would pass {MAX_TEXT:,} characters, their limit together. Withdraw one"
            if on and standing:
                return "a standing rule holds for every prompt, so it cannot be on one branch"
            return _seed_refusal(session, on) if on else None
        case ev.Undone(number):
            pending = any(recorded.number == number for recorded in session.undoable)
            return None if pending else "that command has taken effect, so it cannot be undone"
        case ev.IdeaEdited(idea, title, rationale):
            return _too_long("idea", title + rationale) or _edit_refusal(session, idea, title)
        case ev.Submitted(parent=parent):
            return (_not_branch(session, parent) or _pruned(session, parent, "pruned")) if parent else None
        case ev.Configured(changes):
            return _config_refusal(session, changes)
    return _control_refusal(session, command)


def hint_refusal(text: str) -> str | None:
    return _too_long("hint", text) if text.strip() else "the hint is empty"


def _too_long(what: str, text: str) -> str | None:
    return f"the {what} has {len(text):,} characters, and the limit is {MAX_TEXT:,}" if len(text) > MAX_TEXT else None


def undo_command(session: Session) -> ev.Undone | None:
    """What takes back the latest command that has not yet taken effect."""
    return ev.Undone(session.undoable[-1].number) if session.undoable else None


async def send(file: SessionFile, command: ev.Command, session: Session | None = None) -> None:
    """Record a command, which is on disk when this returns. Give an up-to-date `session` to spare reading it all."""
    require_writable(file)
    session = session or await file.load()
    if why := refusal(session, command):
        raise InputError(why)
    if isinstance(command, ev.Hinted):
        command = msgspec.structs.replace(command, text=scrub(command.text))
    if isinstance(command, ev.IdeaEdited):
        command = ev.IdeaEdited(command.id, scrub(command.title), scrub(command.rationale))
    cuts = _cuts_after(session, command)
    await file.append(command)
    if cuts is not None:
        await list_pruned(file, session, cuts)


def _cuts_after(session: Session, command: ev.Command) -> set[str] | None:
    """None if the command does not change what is pruned."""
    match command:
        case ev.Pruned(node):
            return session.cuts | {node}
        case ev.Restored(node):
            return session.cuts - {node}
        case ev.Undone(number):
            undone = next(recorded.event for recorded in session.undoable if recorded.number == number)
            return session.cuts - {undone.id} if isinstance(undone, ev.Pruned) else None
    return None


def require_writable(file: SessionFile) -> None:
    if is_shipped(file.path) or not file.writable:
        ships = "ships with kerneltui, and " * is_shipped(file.path)
        raise InputError(f"{file.name} {ships}is read-only. Start a search from it: kerneltui run --from {file.name}")


def require_no_engine(file: SessionFile) -> None:
    require_writable(file)
    if file.engine_alive():
        raise InputError(f"{file.name} already has an engine. Watch it with: kerneltui attach {file.name}")


async def require_own_budget(path: Path, session: Session) -> None:
    """Alone, a session would not know what the others of its suite have spent."""
    if is_limited(session.config) and (found := await suite_of(path, session)) and is_limited(found[1].config):
        raise InputError(
            f"{path.stem} shares the budget of the suite {found[0].stem}. Go on with: kerneltui resume "
            f"{found[0].stem}. Or start a search of its own: kerneltui run --from {path.stem}"
        )


def _missing(session: Session, node: str) -> str | None:
    return None if session.node(node) else f"this session has no branch or idea {node}"


def _not_branch(session: Session, node: str) -> str | None:
    if node in session.ideas:
        return f"{node} is an idea: choose one of its branches"
    return None if node in session.branches else f"this session has no branch {node}"


def _pruned(session: Session, node_id: str, words: str) -> str | None:
    node = session.node(node_id)
    return f"{node_id} is {words}" if node and node.pruned else None


def _pruned_as_copy(session: Session, key: str) -> bool:
    """Whether only its code makes it pruned: the operator has said nothing of it, or of anything above it."""
    branch = session.branches.get(key)
    above = branch and session.above(branch)
    return bool(branch and branch.pruned and key not in session.cuts and above and not above.pruned)


def _promoted(session: Session, branch: str) -> str | None:
    return f"{branch} already seeds the next round" if branch in session.promotions else None


def _seed_refusal(session: Session, branch: str) -> str | None:
    if why := _not_branch(session, branch) or _pruned(session, branch, "pruned: restore it first"):
        return why
    return None if session.branches[branch].source else f"{branch} has no source to build on"


def _restore_refusal(session: Session, node_id: str) -> str | None:
    if node_id in session.cuts:
        return None
    cut = next((cut for cut in sorted(session.cuts) if node_id in pruned_by(session, {cut})), None)
    if not cut or not (top := session.node(cut)):
        return f"{node_id} is not pruned"
    below = any(node.id == node_id for node in session.subtree(top))
    return f"{node_id} is pruned because {cut} is{'' if below else ', whose code it repeats'}: restore that"


def _edit_refusal(session: Session, idea: str, title: str) -> str | None:
    if idea not in session.ideas:
        return f"this session has no idea {idea}"
    if session.ideas[idea].branches:
        return f"{idea} is past editing: its branches have started. Hold after ideas to edit them in time"
    return None if title.strip() else "an idea needs a title"


def _config_refusal(session: Session, changes: dict[str, object]) -> str | None:
    for key in changes:
        if key not in SearchConfig.__struct_fields__:
            return f"a search has no setting {key}"
        if key in _FIXED or (key == "strategy" and changes[key] != session.config.strategy):
            return f"the setting {key} of a session cannot change: start a new search from this one"
    try:
        config = session.config.changed(changes)
    except msgspec.ValidationError as error:
        return str(error)
    if "rounds" in changes and config.rounds < len(session.rounds):
        return f"{len(session.rounds)} rounds have started, and rounds is the total: it cannot be {config.rounds}"
    return None


def _control_refusal(session: Session, command: ev.Command) -> str | None:
    if session.state in ("stopped", "done"):
        return f"the search is {session.state}: `kerneltui resume` starts it again"
    if isinstance(command, ev.Paused) and session.paused:
        return "the search is already paused"
    if isinstance(command, ev.Continued) and not (session.paused or session.gate):
        idle = session.state == "waiting" and is_workbench(session)
        return "with no model it waits for a kernel: edit one, or `submit` it" if idle else "the search is not waiting"
    return None
