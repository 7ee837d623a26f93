"""What was asked of a problem's kernels. One that is right for one task may be wrong, or slow, for another."""

from kerneltui.hardware.targets import TARGETS
from kerneltui.problem.ranges import describe_ranges, ranges_of
from kerneltui.records.base import Record
from kerneltui.records.config import SearchConfig
from kerneltui.records.problem import Problem


class KernelTask(Record):
    ranges: dict[str, tuple[int, int]] = {}
    backward: bool = False
    frozen: bool = False
    triton: bool = False  # and not the target's own language

    @property
    def words(self) -> str:
        """Empty for the plain task: forward, at one shape, with weights that may change."""
        ranges = describe_ranges(dict(sorted(self.ranges.items())))
        return ", ".join(
            filter(None, [ranges, "backward" * self.backward, "frozen" * self.frozen, "Triton" * self.triton])
        )

    def serves(self, asked: "KernelTask") -> bool:
        """Whether a kernel found for this task is offered for that one.

        One found with no range, or for weights that change, is a fair start where more is asked, since it is judged
        there first. Never the other way round, and never across the backward pass or languages.
        """
        alike = (self.backward, self.triton) == (asked.backward, asked.triton)
        return alike and self.frozen <= asked.frozen and self.ranges in ({}, asked.ranges)

    def flags_for(self, found: "KernelTask") -> str:
        """What to change on the command line of this task, for it to be offered the kernels found for that one."""
        flags = [f"--{'no-' * self.backward}backward"] if self.backward != found.backward else []
        if found.frozen > self.frozen or (self.frozen and found.backward):
            flags.append(f"--{'no-' * self.frozen}frozen")
        if found.ranges not in ({}, self.ranges):
            flags += [f"--range {name}={low}..{high}" for name, (low, high) in found.ranges.items()]
            flags += [f"and no range for {name}" for name in self.ranges if name not in found.ranges]
        if found.triton != self.triton:
            flags.append("--language triton" if found.triton else "no --language")
        return " ".join(flags)


def task_of(problem: Problem, config: SearchConfig) -> KernelTask:
    ranges = ranges_of(problem, TARGETS[config.target].smaller_sizes)
    return KernelTask(ranges, config.backward, config.frozen, config.language == "triton")
