"""The strongest form of PyTorch, and every figure against it. Screens, prompts and reports all take them from here."""

from collections.abc import Iterable

from kerneltui.records.base import Record
from kerneltui.records.problem import Baseline, Rival
from kerneltui.records.verdict import Timing, Verdict

EAGER = "eager"
COMPILE = "torch.compile"  # the name of its default mode


class Strongest(Record):
    """The fastest form that counts, eager included.

    A kernel and a rival are timed at different moments, but each in turn with eager. So they are compared through
    eager, and a device that has warmed up in between moves no figure.
    """

    name: str
    time_ms: float
    eager_ms: float  # timed in turn with it
    final: bool  # every form has been timed
    sizes_ms: tuple[float, ...] = ()  # at each timed size of the ranges

    @property
    def lead(self) -> float:
        """Its speedup over eager."""
        return self.eager_ms / self.time_ms

    def speedup(self, timing: Timing) -> float:
        return timing.speedup / self.lead

    def ms_beside(self, timing: Timing) -> float:
        """Its time under the conditions of that timing."""
        return timing.reference_ms / self.lead

    def by_size(self, verdict: Verdict) -> list[float]:
        """The speedup over it at each of `verdict.shapes`. Their geometric mean is `speedup`."""
        if not verdict.timing or len(self.sizes_ms) != len(verdict.shapes):
            return [self.speedup(shape.timing) for shape in verdict.shapes]
        drift = verdict.timing.reference_ms / self.eager_ms
        return [drift * ms / shape.timing.time_ms for ms, shape in zip(self.sizes_ms, verdict.shapes, strict=True)]


def find_strongest(baseline: Baseline, rivals: Iterable[Rival], final: bool) -> Strongest | None:
    """None until a form other than eager has a time, or it is known that none will."""
    forms = [
        Strongest(rival.name, rival.time_ms, rival.eager_ms or baseline.eager_ms, final, rival.sizes_ms)
        for rival in rivals
        if rival.time_ms
    ]
    eager = Strongest(EAGER, baseline.eager_ms, baseline.eager_ms, final)
    return max([eager, *forms], key=lambda form: form.lead) if forms or final else None


def so_far(strongest: Strongest | None) -> str:
    """The mark of a figure that may fall, since some forms are still to be timed."""
    return " (so far)" if strongest and not strongest.final else ""


def speed_words(timing: Timing, strongest: Strongest | None) -> str:
    """Such as "224% of torch.compile, 4130% of eager"."""
    eager = f"{timing.speedup:.0%} of eager"
    if not strongest or strongest.name == EAGER:
        return eager
    return f"{strongest.speedup(timing):.0%} of {strongest.name}{so_far(strongest)}, {eager}"


def strongest_words(strongest: Strongest | None) -> str:
    if not strongest:
        return "the strongest PyTorch is not measured yet"
    return (
        f"the strongest PyTorch{'' if strongest.final else ' so far'} is {strongest.name}, {strongest.time_ms:.4g} ms"
    )


def rival_words(rival: Rival) -> str:
    """The share is what ranks it, since eager's time may have moved since the baseline."""
    if not rival.time_ms:
        return f"{rival.name} does not count: {rival.reason}"
    share = f", {rival.eager_ms / rival.time_ms:.0%} of eager" if rival.eager_ms else ""
    return f"{rival.name} {rival.time_ms:.4g} ms{share}"
