"""The `// tune:`, `// flags:` and `// arch:` lines of a kernel. In Triton they are `# tune:` and `# arch:`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kerneltui.records.candidate import is_triton
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import Device

MAX_LINE = 2_000  # characters
MAX_LINES = 200
_LINE = re.compile(r"^[ \t]*(?P<mark>//)[ \t]*(?P<kind>tune|flags|arch):(?P<text>.*)", re.M)
_PYTHON_LINE = re.compile(r"^[ \t]*(?P<mark>#)[ \t]*(?P<kind>tune|arch):(?P<text>.*)", re.M)
_TUNE = re.compile(r"([A-Za-z_]\w*)\s*=\s*([\w.+-]+(?:\s*,\s*[\w.+-]+)*),?")
_ARCH = re.compile(r"sm_(\d{2,4})([af]?)")
_FLAG = re.compile(
    r"-O[0-3]|-D[A-Za-z_]\w*(=[\w.+-]+)?|--?std=c\+\+(17|20)|--?use_fast_math|--?maxrregcount=\d+|-lineinfo"
    r"|--?(ftz|fmad|prec-div|prec-sqrt)=(true|false)|--?expt-relaxed-constexpr|--?(expt-)?extended-lambda"
    r"|--?extra-device-vectorization|--?restrict|-Xptxas=(-O[0-3]|-v|-dl[cs]m=(ca|cg|cs|wb|wt))"
    r"|-f(no-)?(fast-math|unroll-loops|math-errno|trapping-math|tree-vectorize|associative-math|signed-zeros)"
    r"|-ffp-contract=(fast|on|off)|-fopenmp(-simd)?|-march=native|-m(avx\w*|fma|f16c|sse[\d.]+)"
    r"|-mprefer-vector-width=\d+"
)
_ALREADY_GIVEN = re.compile(r"-lcuda|-lcudart|-lm")


class DirectiveError(InputError):
    pass


@dataclass(frozen=True)
class Directives:
    tune: dict[str, tuple[str, ...]] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    arch: str | None = None

    def macros(self, chosen: Mapping[str, str]) -> dict[str, str]:
        """The value of each tuned macro: the chosen one, else the first."""
        return {name: chosen[name] if chosen.get(name) in values else values[0] for name, values in self.tune.items()}


def _lines(kernel: str) -> re.Pattern[str]:
    return _PYTHON_LINE if is_triton(kernel) else _LINE


def _text(line: re.Match[str]) -> str:
    """What follows the colon, less a comment."""
    return line["text"].partition(line["mark"])[0].strip()


def parse_directives(kernel: str) -> Directives:
    """Raises DirectiveError, which names the line."""
    tune: dict[str, tuple[str, ...]] = {}
    flags: list[str] = []
    arch = None
    for count, line in enumerate(_lines(kernel).finditer(kernel), 1):
        mark, kind, text = line["mark"], line["kind"], _text(line)
        shown = text if len(text) <= 200 else f"{' '.join(text[:200].split())} ..."
        where = f"line {kernel.count(chr(10), 0, line.start()) + 1}, `{mark} {kind}: {shown}`"
        if len(text) > MAX_LINE:
            raise DirectiveError(f"{where}: it has {len(text):,} characters, and the limit is {MAX_LINE:,}")
        if count > MAX_LINES:
            raise DirectiveError(f"{where}: a kernel may have {MAX_LINES} such lines at most")
        if kind == "tune":
            if not (found := _TUNE.fullmatch(text)):
                raise DirectiveError(f"{where}: write one macro a line, such as `{mark} tune: BLOCK = 256, 512`")
            tune[found[1]] = tuple(dict.fromkeys(value.strip() for value in found[2].split(",")))
        elif kind == "arch":
            if not _ARCH.fullmatch(text):
                raise DirectiveError(f"{where}: name one architecture, such as `{mark} arch: sm_90a`")
            arch = text
        else:
            words = re.sub(r"(-Xptxas|-maxrregcount)\s+", r"\1=", text).split()
            flags += (words := [word for word in words if not _ALREADY_GIVEN.fullmatch(word)])
            if refused := [flag for flag in words if not _FLAG.fullmatch(flag)]:
                raise DirectiveError(
                    f"{where}: {refused[0]} is not an allowed flag. The build sets the architecture and libraries; "
                    "allowed are -O, -D, -std, --use_fast_math, -maxrregcount and the like"
                )
    return Directives(tune, tuple(flags), arch)


def bake(kernel: str, chosen: Mapping[str, str]) -> str:
    """The source with the chosen values first on their `// tune:` lines."""

    def reorder(line: re.Match[str]) -> str:
        found = _TUNE.fullmatch(text) if line["kind"] == "tune" and len(text := _text(line)) <= MAX_LINE else None
        if not found or found[1] not in chosen:
            return line[0]
        values = dict.fromkeys([chosen[found[1]], *(value.strip() for value in found[2].split(","))])
        return line[0].replace(text, f"{found[1]} = {', '.join(values)}", 1)

    return _lines(kernel).sub(reorder, kernel)


def without_tuning(kernel: str) -> str:
    """The source with only the macros' names on its `// tune:` lines, so the same for every tuning of it."""
    return _lines(kernel).sub(lambda line: line[0].partition("=")[0] if line["kind"] == "tune" else line[0], kernel)


def misfit(kernel: str, device: Device) -> str | None:
    """Why the kernel cannot run on the device. `sm_90` means that or later, `sm_90a` exactly that."""
    needs = next((_text(line) for line in _lines(kernel).finditer(kernel) if line["kind"] == "arch"), "")
    needed, present = _ARCH.fullmatch(needs), _ARCH.fullmatch(device.arch)
    if not needed or not present:
        return None
    need, have = int(needed[1]), int(present[1])
    fits = {"": have >= need, "a": have == need, "f": have >= need and have // 10 == need // 10}[needed[2]]
    return None if fits else f"it needs {needs}, and {device.name} is {device.arch}"
