"""The part of the session screen that commands the search."""

import msgspec

from kerneltui.control import commands
from kerneltui.policy.workbench import is_workbench
from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from kerneltui.records.session import Branch, Idea
from kerneltui.tui import keys, terminal
from kerneltui.tui.base import app_of, explained
from kerneltui.tui.screens.watching import WatchingScreen
from kerneltui.tui.views import ideas, status, tabs


class SteeringScreen(WatchingScreen):
    BINDINGS = keys.bindings(*keys.STEER)

    def require_steerable(self) -> None:
        keymap = app_of(self).keymap
        if not self.feed.file.writable:
            raise InputError(f"This session is read-only. {keymap['fork']} starts a new search from a branch of it.")
        if self.feed.past:
            raise InputError(f"This is an earlier round. {keymap['back']} returns to now, where you can steer.")

    async def send(self, command: ev.Command) -> None:
        self.require_steerable()
        if isinstance(command, ev.Pruned | ev.Restored | ev.Promoted):  # or a second press would meet another row
            self.board.search.following = False
        await self.catch_up()
        await commands.send(self.feed.file, command, self.feed.live)
        await self.catch_up()

    async def _send_and_say(self, command: ev.Command, done: str) -> None:
        await self.send(command)
        app_of(self).say(f"{done} {app_of(self).keymap['undo']} undoes it.")

    @explained
    async def action_prune(self) -> None:
        self.require_steerable()
        live, node = self.feed.live, self.board.node
        row = self.board.ideas.key or "" if self.board.active is self.board.ideas else ""
        if row.startswith(ideas.HINT):
            await self._undo(ev.Undone(int(row.removeprefix(ideas.HINT))))
        elif row.startswith(ideas.PROMOTION):
            promotion = ev.Promoted(row.removeprefix(ideas.PROMOTION))
            await self._undo(next((ev.Undone(e.number) for e in live.undoable if e.event == promotion), None))
        elif node is None or row.startswith(ideas.ROUND):
            raise InputError("Choose a branch or an idea to prune.")
        elif node.pruned:
            await self.send(ev.Restored(node.id))
            app_of(self).say(f"Restored {node.id}.")
        else:
            below = sum(1 for _ in live.subtree(node)) - 1
            await self._send_and_say(
                ev.Pruned(node.id), f"Pruned {node.id}{f' and {below} below it' if below else ''}."
            )

    @explained
    async def action_promote(self) -> None:
        self.require_steerable()
        branch = self.branch("promote")
        await self._send_and_say(ev.Promoted(branch.id), f"{branch.id} seeds the next round.")

    @explained
    async def action_inject(self) -> None:
        from kerneltui.tui.screens.hint import HintDialog

        self.require_steerable()
        node = self.board.node
        usable = isinstance(node, Branch) and not commands.refusal(self.feed.live, ev.Hinted("an idea", node.id))
        self.app.push_screen(HintDialog(self.feed.live, node.id if node and usable else None, self.send))

    @explained
    async def action_undo(self) -> None:
        self.require_steerable()
        await self._undo(commands.undo_command(self.feed.live))

    async def _undo(self, command: ev.Undone | None) -> None:
        undone = next((e.event for e in self.feed.live.undoable if command and e.number == command.command), None)
        if command is None or undone is None:
            raise InputError("Nothing to undo: every command has taken effect.")
        await self.send(command)
        what = f"{type(undone).__name__.lower()} {undone.id}" if isinstance(undone, ev.Pruned | ev.Promoted) else ""
        app_of(self).say(f"Undone: {what}." if what else "The hint is withdrawn.")

    @explained
    async def action_edit(self) -> None:
        from kerneltui.tui.screens.hint import IdeaDialog

        self.require_steerable()
        if isinstance(idea := self.board.node, Idea):
            if why := commands.refusal(self.feed.live, ev.IdeaEdited(idea.id, idea.title)):
                raise InputError(why)
            self.app.push_screen(IdeaDialog(idea, self.send))
        else:
            await self._edit_source(self.branch("edit"))

    async def _edit_source(self, branch: Branch) -> None:
        file, live, app = self.feed.file, self.feed.live, app_of(self)
        if branch.source is None:
            raise InputError(f"{branch.id} has no source to edit.")
        if why := commands.refusal(live, ev.Submitted(branch.source, branch.id)):
            raise InputError(why)
        candidate = await file.candidate(branch.source)
        part = "kernel" if candidate.kernel and self.board.source.tab != "model" else "model"
        name = f"{file.name}-{branch.id}-{tabs.tabs_of(live, branch.id)[part]}"
        before = getattr(candidate, part)
        after = await terminal.edit(app, terminal.scratch_file(name, before))
        if after.strip() in ("", before.strip()):
            raise InputError("The file was not changed, so there is nothing to judge.")
        source = await file.put_candidate(msgspec.structs.replace(candidate, **{part: after}))
        await self.send(ev.Submitted(source, branch.id))
        await self.start_engine()
        app.say(f"Your edit will be judged as a new branch under {branch.id}.")

    @explained
    async def action_go(self) -> None:
        self.require_steerable()
        live = self.feed.live
        if self.feed.running:
            await self.send(ev.Continued() if live.paused or live.gate else ev.Paused())
        elif status.exhausted(live) and not is_workbench(live):
            raise InputError(f"The search is done. {app_of(self).keymap['add_round']} adds a round.")
        else:
            await self.start_engine()

    @explained
    async def action_add_round(self) -> None:
        live = self.feed.live
        rounds = (len(live.rounds) if live.state == "done" else live.config.rounds) + 1
        await self.send(ev.Configured({"rounds": rounds}))
        await self.start_engine()
        app_of(self).say(f"The search now has {rounds} rounds.")

    @explained
    async def action_stop(self) -> None:
        from kerneltui.tui.screens.dialog import Confirm

        self.require_steerable()
        if not self.feed.running:
            raise InputError(f"The search is already {self.feed.live.state}.")
        question = "Everything so far is kept, and you can continue it later."
        self.app.push_screen(Confirm("Stop the search?", question, "stop", lambda: self.send(ev.StopRequested())))

    @explained
    async def action_plan(self) -> None:
        from kerneltui.tui.screens.plan import PlanDialog

        self.require_steerable()
        self.app.push_screen(PlanDialog(self.feed, self.send))

    async def start_engine(self) -> None:
        """Unless one is running. Someone else's session holds code that would run here, so that asks first."""
        from kerneltui.tui.screens.dialog import Confirm

        async def start() -> None:
            from kerneltui.control import detach

            await detach.start_engine(self.feed.file.path)
            await self.catch_up()
            await self.feed.show_presence(app_of(self).last_key, at_once=True)

        if self.feed.running:
            return
        if status.trusted(self.feed.file.path, self.feed.live):
            await start()
        else:
            warning = status.foreign_code(self.feed.file.path, self.feed.live)
            self.app.push_screen(Confirm("Run someone else's code?", warning, "run it", start))
