"""Every key, once: for the bindings, the bar at the bottom, the help, the palette and the settings file."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from textual.binding import Binding, BindingType
from textual.keys import format_key

from kerneltui.records.errors import InputError


class Key(NamedTuple):
    action: str  # also its name in the settings file
    keys: str
    help: str


MOVE = (
    Key("down", "j,down", "down"),
    Key("up", "k,up", "up"),
    Key("left", "h,left", "fold, or scroll left"),
    Key("right", "l,right", "unfold, or scroll right"),
    Key("page_down", "pagedown,ctrl+d", "a page down"),
    Key("page_up", "pageup,ctrl+u", "a page up"),
    Key("first", "g,home", "to the top"),
    Key("last", "G,end", "to the bottom"),
    Key("choose", "enter", "open the row"),
)
LOOK = (
    Key("best", "b", "jump to the best branch"),
    Key("follow", "F", "follow the live branches again"),
    Key("find", "slash", "filter the tree, or search the source"),
    Key("next_match", "n", "next match in the source"),
    Key("previous_match", "N", "previous match in the source"),
    Key("verdicts", "v", "filter the tree by verdict"),
    Key("next_tab", "right_square_bracket", "next source tab"),
    Key("previous_tab", "left_square_bracket", "previous source tab"),
    Key("diff", "d", "diff against the parent or the mark"),
    Key("mark", "m", "mark a branch to diff against"),
    Key("fault", "c", "jump to the next compiler error"),
    Key("next_pane", "tab", "next pane (or its number, 1 to 6)"),
    Key("previous_pane", "shift+tab", "previous pane"),
    Key("zoom", "z", "zoom the pane"),
    Key("back", "escape", "leave the zoom, filter or review"),
)
STEER = (
    Key("prune", "x", "prune, restore, or withdraw a hint"),
    Key("promote", "p", "promote: seed the next round"),
    Key("inject", "i", "inject an idea or a standing rule"),
    Key("edit", "e", "edit the kernel, or a held idea"),
    Key("undo", "u", "undo the last prune, promotion or hint"),
    Key("go", "space", "pause, or continue"),
    Key("plan", "w", "width, models, budget and the gate"),
    Key("add_round", "plus", "add a round"),
    Key("stop", "S", "stop the search"),
)
REVIEW = (
    Key("earlier", "comma,less_than_sign", "step a round back"),
    Key("later", "full_stop,greater_than_sign", "step a round forward"),
    Key("lineage", "L", "lineage: the story of a branch"),
    Key("ledger", "A", "ledger by model, category and origin"),
    Key("fork", "f", "start a new search from the branch"),
    Key("export", "o", "export"),
    Key("copy", "y", "copy the tab (OSC 52, and a file)"),
    Key("home", "H", "home: all sessions"),
)
HOME = (
    Key("new", "n", "new search"),
    Key("find", "slash", "search the list"),
    Key("rename", "r", "rename the session"),
    Key("delete", "x,delete", "delete the session or suite"),
)
SUITE = (
    Key("skip", "x", "skip the block, or take that back"),
    Key("favour", "p", "favour the block, or take that back"),
    Key("go", "space", "pause, or continue"),
    Key("stop", "S", "stop the suite"),
    Key("find", "slash", "filter the list"),
    Key("back", "escape", "leave the filter"),
    Key("home", "H", "home: all sessions"),
)
ALWAYS = (
    Key("help", "question_mark", "this help"),
    Key("command_palette", "colon,ctrl+p", "command palette and themes"),
    Key("detach", "q,ctrl+c", "detach; the search goes on"),
)
FORM = (
    Key("accept", "ctrl+s", "accept a form or a hint"),
    Key("editor", "ctrl+o", "write the hint in $EDITOR"),
)
GROUPS = {
    "Move": MOVE, "Look": LOOK, "Steer": STEER, "Review": REVIEW, "Home": HOME, "Suite": SUITE, "Forms": FORM,
    "Always": ALWAYS,
}  # fmt: skip
DEFAULTS = {key.action: key.keys for group in GROUPS.values() for key in group}
# The groups that are in force at the same time.
_TOGETHER = ((MOVE, LOOK, STEER, REVIEW, ALWAYS), (MOVE, HOME, ALWAYS), (MOVE, SUITE, ALWAYS), (FORM,))
_LIKE = {"skip": "prune", "favour": "promote"}  # so a key that the user took from one is free of both
_SPARE = ("ctrl+f", "f5", "f6")
COMMANDS = {key.action for key in (*LOOK, *STEER, *REVIEW, *HOME, *SUITE, *ALWAYS)} - {"command_palette"}


def bindings(*keys: Key, priority: bool = False) -> list[BindingType]:
    return [Binding(key.keys, key.action, key.help, show=False, priority=priority, id=key.action) for key in keys]


def _names(action: str, keys: str) -> list[str]:
    """Textual's names for keys as a person writes them, such as "?" or "j, down"."""
    if not keys.strip(", ") and keys != ",":
        raise InputError(f"the settings file gives {action} no key")
    written = ["comma"] if keys == "," else [name.strip() for name in keys.split(",") if name.strip()]
    return [binding.key for binding in Binding.make_bindings((name, action) for name in written)]


class Keymap:
    """The keys in force: the defaults, with the user's changes."""

    def __init__(self, changes: Mapping[str, str]) -> None:
        for action in changes.keys() - DEFAULTS.keys():
            nearest = difflib.get_close_matches(action, DEFAULTS, 1, 0)[0]
            raise InputError(
                f"the settings file maps a key to {action!r}, which is no action. Did you mean {nearest!r}?"
            )
        self.changes = {action: ",".join(_names(action, keys)) for action, keys in changes.items()}
        for action, like in _LIKE.items():
            if like in self.changes:
                self.changes.setdefault(action, self.changes[like])
        taken = {name for names in self.changes.values() for name in names.split(",")}
        if DEFAULTS["follow"] in taken:  # a settings file may be older than this action
            self.changes.setdefault("follow", next((key for key in _SPARE if key not in taken), _SPARE[0]))
        for groups in _TOGETHER:
            owners: dict[str, str] = {}
            for action in (key.action for group in groups for key in group):
                for name in self.changes.get(action, DEFAULTS[action]).split(","):
                    if (owner := owners.setdefault(name, action)) != action:
                        raise InputError(f"with the settings file's [keys], {name!r} is both {owner} and {action}")

    def __getitem__(self, action: str) -> str:
        """The action's first key, as it is shown."""
        return self.all(action)[0]

    def all(self, action: str) -> list[str]:
        names = self.changes.get(action, DEFAULTS[action]).split(",")
        return [name if len(name) == 1 or name == "enter" else format_key(name) for name in names]
