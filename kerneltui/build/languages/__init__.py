"""What kernels are written in, a file each."""

from kerneltui.build.languages.cpp import Cpp
from kerneltui.build.languages.cuda import Cuda
from kerneltui.build.languages.interface import CompiledLanguage, Language
from kerneltui.build.languages.triton import Triton
from kerneltui.records.candidate import Candidate
from kerneltui.records.config import SearchConfig
from kerneltui.records.hardware import TargetName

TRITON = Triton()
COMPILED: tuple[CompiledLanguage, ...] = (Cuda(), Cpp())
LANGUAGES: tuple[Language, ...] = (*COMPILED, TRITON)


def language_for(target: TargetName) -> CompiledLanguage:
    """The target's default."""
    return next(language for language in COMPILED if language.target == target)


def language_named(name: str | None, target: TargetName) -> Language:
    """With no name, the target's default."""
    return next((language for language in LANGUAGES if language.name == name), language_for(target))


def search_language(config: SearchConfig) -> Language:
    """What the models are asked to write. A seed or a submitted branch may be in another."""
    return language_named(config.language, config.target)


def language_of(candidate: Candidate, target: TargetName) -> Language:
    return TRITON if candidate.in_triton else language_for(target)
