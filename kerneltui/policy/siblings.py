"""Ideas that came out slow, and what the measurements say of why. A bad first try is not a bad idea."""

import math

from kerneltui.policy.diagnosis import launches
from kerneltui.policy.history import best_of, clip
from kerneltui.records.session import Branch, Idea, Session
from kerneltui.text import plural

SLOW = 0.9  # of its seed's speed; for a whole design, of the best's
SHOWN = 5  # the latest
STAGES = 3  # the slowest kernels of each


def slow_try(session: Session, idea: Idea) -> Branch | None:
    """The idea's best branch, if that is correct and clearly slow."""
    best, rival = best_of(session, idea), session.branches.get(idea.parent or session.best or "")
    slow = best and rival and (best.speedup or 0.0) < SLOW * (rival.speedup or 0.0)
    return best if best and slow and not (best.pruned or best.outdated) else None


def slow_tries(session: Session, seed: str | None) -> list[Branch]:
    """Without the seed's own line, whose diagnosis a prompt has in full."""
    line = {branch.idea for branch in session.lineage(seed)} if seed else set()
    tries = (slow_try(session, idea) for idea in session.ideas.values() if idea.id not in line)
    return [branch for branch in tries if branch][-SHOWN:]


def in_brief(session: Session, branch: Branch) -> str:
    verdict, baseline = branch.verdict, session.baseline
    assert verdict and verdict.timing and baseline
    said = [f"{verdict.timing.time_ms:.4g} ms"]
    for kernel in launches(verdict.kernels or (branch.build.kernels if branch.build else ()))[:STAGES]:
        facts = [f"{kernel.time_ms:.4g} ms"] if kernel.time_ms else []
        if kernel.grid and kernel.block:
            blocks, units = math.prod(kernel.grid), baseline.device.units
            facts.append(
                f"{plural(blocks, 'block')} of {math.prod(kernel.block)} threads"
                + f" on {units} SMs" * (blocks < units)
            )
        facts += [f"{kernel.registers} registers"] if kernel.registers else []
        facts += [f"{kernel.spill_bytes} bytes spilled"] if kernel.spill_bytes else []
        facts += [f"occupancy {kernel.occupancy:.0%}"] if kernel.occupancy else []
        if facts:
            said.append(f"{'' if kernel.own else 'PyTorch runs '}{clip(kernel.name, 50)}: {', '.join(facts)}")
    if verdict.keeps_weights and not session.config.frozen:
        said.append("it repacks its weights in the timed call")
    if (other := verdict.other_timing) and other.speedup * SLOW > verdict.timing.speedup:
        said.append(f"on other data it takes {other.time_ms:.4g} ms")
    return "; ".join(said)
