"""Which blocks of a profile are searched. Pure."""

import difflib
from collections.abc import Mapping, Sequence

from kerneltui.records.errors import InputError
from kerneltui.workload.blocks import NOT_NAMED, Block, encloses, overlap

LEAST_GAIN = 0.02  # of the whole run's time; a search for less would not show in the end-to-end check
MOST_BLOCKS = 8
LAYERS_SUFFICE = 0.5  # of a block's gain: if the layers in it can give this much, they are searched in its place


def gain(block: Block) -> float:
    """The part of the whole run's time that a kernel at the floor would save."""
    return 1 - 1 / block.most_gain if block.floor_ms and block.most_gain > 0 else block.share


def choose_blocks(blocks: Sequence[Block], unfit: Mapping[str, str]) -> dict[str, str]:
    """Why each block is not searched; empty for the chosen, of which no two overlap. `unfit` rules some out.

    A block comes before its parts, since the gain is in fusing them. But a stack of layers gives way to the layer,
    whose one kernel serves them all, except in decoding, where the time goes between the kernels of a step.
    A step whose problem lacks some of its sizes is no such exception.
    """
    unfit = _with_unpatchable(blocks, unfit)
    reasons = {block.name: unfit[block.name] for block in blocks if block.name in unfit}
    open_ = sorted((block for block in blocks if block.name not in unfit), key=_outermost_first)
    repeated = {block.class_name for block in blocks if len(block.modules) > 1} - {"Sequential"}
    layers = [b for b in open_ if not b.leaf and (len(b.modules) > 1 or b.class_name in repeated)]
    chosen: list[Block] = []
    for block in open_:
        if rival := next((other for other in chosen if overlap(block, other)), None):
            reasons[block.name] = f"it overlaps {rival.name}"
        elif gain(block) < LEAST_GAIN:
            reasons[block.name] = f"it can save less than {LEAST_GAIN:.0%} of the run"
        elif block not in layers and (block.phase != "decode" or block.unserved) and _layers_suffice(block, layers):
            reasons[block.name] = "its layers are searched in its place"
        else:
            chosen.append(block)
    for place, block in enumerate(sorted(chosen, key=gain, reverse=True)):
        reasons[block.name] = "" if place < MOST_BLOCKS else f"{MOST_BLOCKS} other blocks can gain more"
    return reasons


def _with_unpatchable(blocks: Sequence[Block], unfit: Mapping[str, str]) -> Mapping[str, str]:
    return {**unfit, **{b.name: f"a patch could not use it: {b.unpatchable}" for b in blocks if b.unpatchable}}


def _outermost_first(block: Block) -> tuple[bool, int, float]:
    """By depth and not by share, which a block and its one large part have alike, give or take the noise.

    A leaf comes last, since a norm may serve both in the layers and, nearer the top, after them.
    """
    return block.leaf, min((len(path.split(".")) if path else 0 for path in block.modules), default=0), -gain(block)


def _layers_suffice(block: Block, layers: Sequence[Block]) -> bool:
    inside: list[Block] = []
    for layer in layers:
        if encloses(block, layer) and gain(layer) >= LEAST_GAIN and not any(overlap(layer, it) for it in inside):
            inside.append(layer)
    return sum(map(gain, inside)) >= LAYERS_SUFFICE * gain(block)


def named_blocks(blocks: Sequence[Block], unfit: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """As `choose_blocks`, for the user's own choice: each a block's name, its class or the path of an instance."""
    unfit = _with_unpatchable(blocks, unfit)
    chosen: list[Block] = []
    for name in names:
        found = [block for block in blocks if block.name == name] or [
            block for block in blocks if name == block.class_name or name in block.modules
        ]
        if not found:
            known = [word for block in blocks for word in (block.name, block.class_name, *block.modules)]
            near = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {near[0]}?" if near else "`kerneltui profile` lists them"
            raise InputError(f"--block {name}: the workload runs no block of that name, class or path. {advice}")
        if not (fit := [block for block in found if block.name not in unfit]):
            raise InputError(f"--block {name}: {found[0].name} cannot be searched: {unfit[found[0].name]}")
        for block in sorted(fit, key=_outermost_first):
            if not (rival := next((other for other in chosen if other is block or overlap(block, other)), None)):
                chosen.append(block)
            elif rival not in fit:
                raise InputError(f"--block {name}: {block.name} overlaps {rival.name}, so choose one of them")
    return {b.name: "" if b in chosen else unfit.get(b.name, NOT_NAMED) for b in blocks}
