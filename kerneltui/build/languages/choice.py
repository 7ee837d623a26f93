"""Settles the language and the target together, since each narrows the other."""

from kerneltui.build.languages import TRITON, language_named
from kerneltui.build.languages.interface import Language
from kerneltui.build.languages.triton import INTERPRET, interprets
from kerneltui.hardware.targets import AskedTarget, choose_target, cuda_lacks
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import LanguageName, TargetName

_INTERPRETED = "Triton's interpreter runs the kernels, so results are checked and times mean nothing"


def choose_target_for(name: LanguageName | None, asked: AskedTarget, elsewhere: bool = False) -> tuple[TargetName, str]:
    """The target, and why. Raises InputError if the language cannot run. `elsewhere` is where the judges are."""
    if not name:
        return (asked, "") if elsewhere and asked != "auto" else choose_target(asked)
    language = language_named(name, "cuda")
    if language is TRITON and interprets() and (asked == "cpu" or (asked == "auto" and cuda_lacks(nvcc=False))):
        require(language, "cpu")
        return "cpu", _INTERPRETED
    if asked not in ("auto", language.target):
        raise InputError(_wrong_target(language, asked))
    if elsewhere:
        return language.target, ""
    if language.target == "cuda" and (lacking := cuda_lacks(nvcc=language is not TRITON)):
        also = f" {lacks}." if (lacks := language.lacks("cpu")) else ""
        raise InputError(f"{language.label} kernels cannot run here: {lacking}.{also} See `kerneltui doctor`")
    require(language, language.target)
    target = language.target if language is TRITON else choose_target(language.target)[0]
    return target, f"the kernels are in {language.label}"


def obstacle(language: Language, target: TargetName) -> str:
    """Why kernels in the language cannot be judged on this machine, if they cannot."""
    return language.lacks(target) if language.runs_on(target) else _wrong_target(language, target)


def require(language: Language, target: TargetName) -> None:
    if reason := obstacle(language, target):
        raise InputError(reason)


def _wrong_target(language: Language, target: str) -> str:
    instead = f". With {INTERPRET}=1, its interpreter checks their results on the CPU" if language is TRITON else ""
    return f"{language.label} kernels need the {language.target} target, and this one is {target}{instead}"
