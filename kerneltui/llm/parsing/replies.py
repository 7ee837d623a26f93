"""Ideas and candidates, out of what models really send."""

import ast
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from kerneltui.llm.parsing.edits import EditError, apply_edits, read_edits
from kerneltui.llm.parsing.loose_json import MAX_DEPTH, JsonTooDeepError, read_loose_json
from kerneltui.llm.parsing.markdown import Block, after_thinking, blocks
from kerneltui.records.base import Record
from kerneltui.records.candidate import Candidate, is_triton
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.events import CATEGORIES

MAX_TITLE, MAX_RATIONALE = 300, 12_000  # characters; both go into later prompts
MAX_LINES = 100_000  # of a reply, after its thinking
MAX_IDEAS_TEXT = 500_000  # characters of a reply with ideas, after its thinking
MAX_IDEAS = 1000  # those after these are not read
MAX_FILE = 500_000  # characters of a kernel or a model.py
_KERNEL_LABELS = {"cuda", "cu", "cuh", "cpp", "c++", "cxx", "cc", "c", "hpp", "h", "cudacpp", "nvcc"}
_PYTHON_LABELS = {"python", "py", "python3"}
_OTHER_LABELS = {"diff", "patch", "bash", "sh", "shell", "console", "json"}
_MODEL_CLASS = re.compile(r"^[ \t]*class[ \t]+ModelNew\b|^ModelNew[ \t]*=", re.M)
_ENTRY_POINT = re.compile(r'extern\s*"C"')
_DEFINED_ENTRY_POINT = re.compile(r'extern\s*+"C"(?:(?!extern\s*+"C")[^;{])*+\{')
_TRITON_KERNEL = re.compile(r"^[ \t]*+@(?:triton\.)?jit\b", re.M)
_IMPORTS_KERNEL = re.compile(r"^[ \t]*+(?:from[ \t]++|import[ \t]++(?:[\w. ]++,[ \t]*+)*?)kernel\b", re.M)
_EDIT_START = re.compile(r"^[ \t]*+<{5,9}+ ?SEARCH", re.M | re.I)
_FENCE_END = re.compile(r"\A\s*+(?:`{3,}+|~{3,}+)[ \t]*+$", re.M)  # of the block that held the last edit
_IDEAS_START = re.compile(r"""\{\s*["'“]?ideas["'”]?\s*:|\[\s*\{|\{\s*["'“]?(title|category|rationale)\b""", re.I)


class ReplyError(KerneltuiError):
    """A reply cannot be used. The message is written so that a model can act on it."""


class ProposedIdea(Record):
    title: str
    category: str = ""  # one of CATEGORIES, or empty
    rationale: str = ""


def parse_candidate(text: str, previous_model: str | None = None) -> Candidate:
    """The last complete kernel and model.py. Earlier blocks are drafts, and later fragments are commentary."""
    found = blocks(_answer(text))
    code = [block for block in found if block.label not in _OTHER_LABELS]
    models = [block for block in code if _MODEL_CLASS.search(block.text)]
    rest = [block for block in code if not _MODEL_CLASS.search(block.text) and block.label not in _PYTHON_LABELS]
    kernels = (
        [block for block in code if _is_whole_kernel(block)]
        or [block for block in rest if _ENTRY_POINT.search(block.text)]
        # With no entry point at all, the builder's message says best what is missing.
        or sorted((block for block in rest if block.label in _KERNEL_LABELS), key=lambda block: len(block.text))
    )
    if any(len(block.text) > MAX_FILE for block in (*kernels[-1:], *models[-1:])):
        raise ReplyError(f"a file in the reply is over the limit of {MAX_FILE:,} characters")
    if found and not found[-1].closed and _loses_code(found[-1], kernels, models):
        raise ReplyError(
            "the reply was cut off inside a code block. Write less before the code, or raise the output cap"
        )
    if models and _stands_alone(models[-1].text, bool(kernels)):
        return Candidate(models[-1].text)
    if not kernels:
        raise ReplyError("the reply has no fenced cuda or cpp block with the whole kernel file, nor a whole kernel.py")
    if model := models[-1].text if models else previous_model:
        return Candidate(model, kernels[-1].text)
    raise ReplyError("the reply has no fenced python block that defines class ModelNew")


def parse_change(text: str, seed: Candidate, kernel_file: str, cut_off: bool = False) -> Candidate:
    """A reply to a prompt that showed `seed`: edits to it, whole files, or one file whole and edits to the other."""
    answer = _answer(text)
    if not _EDIT_START.search(answer):
        try:
            return parse_candidate(text, seed.model if seed.kernel else None)
        except ReplyError:
            if not cut_off and any(block.label in ("diff", "patch") for block in blocks(answer)):
                raise EditError("A diff is not read: write SEARCH and REPLACE blocks.") from None
            raise
    if cut_off:  # even between two edits, when the rest would apply
        raise ReplyError("the reply was cut off, so some of its edits may be missing")
    edits, before, after = read_edits(answer)
    rest = _FENCE_END.sub("", after)
    if all(_whole_files(rest)):  # the edits were a draft
        return parse_candidate(rest)
    files = {kernel_file: seed.kernel, "model.py": seed.model}
    changed = apply_edits(files, edits)
    for name, whole in zip(files, _whole_files(f"{before}\n{after}"), strict=True):
        if whole and name in changed:
            raise EditError(
                f"The reply has edits to {name}, and a block that reads as all of it. Send one or the other."
            )
        files[name] = changed.get(name) or whole or files[name]
        if len(files[name]) > MAX_FILE:
            raise EditError(f"They would take {name} over the limit of {MAX_FILE:,} characters.")
    return Candidate(files["model.py"], files[kernel_file])


def _whole_files(text: str) -> tuple[str, str]:
    """The last whole kernel and model.py, each empty if there is none."""
    code = [block for block in blocks(text) if block.closed and block.label not in _OTHER_LABELS]
    models = [block.text for block in code if _MODEL_CLASS.search(block.text)]
    kernels = [block.text for block in code if _is_whole_kernel(block)]
    return kernels[-1] if kernels else "", models[-1] if models else ""


def _is_whole_kernel(block: Block) -> bool:
    if _MODEL_CLASS.search(block.text):
        return False
    if is_triton(block.text):
        return bool(_TRITON_KERNEL.search(block.text))
    return block.label not in _PYTHON_LABELS and bool(_DEFINED_ENTRY_POINT.search(block.text))


def _stands_alone(model: str, beside_a_kernel: bool) -> bool:
    """Whether it is a KernelBench-style file. Any kernel block beside one is a draft or an excerpt."""
    has_kernels = "load_inline" in model or _TRITON_KERNEL.search(model)
    return bool(has_kernels) and not (beside_a_kernel and _IMPORTS_KERNEL.search(model))


def _loses_code(unclosed: Block, kernels: list[Block], models: list[Block]) -> bool:
    """Whether the last block is unfinished code, rather than whole code that lacks its fence, or a remark."""
    lines = unclosed.text.rstrip().split("\n")
    if unclosed in models:
        return not ("def forward" in unclosed.text and lines[-1].strip().startswith("return ") and _compiles(unclosed))
    if unclosed in kernels:
        whole = _ENTRY_POINT.search(unclosed.text) and unclosed.text.count("{") == unclosed.text.count("}")
        return not (whole and lines[-1] == "}")
    return (
        not (kernels and models) or "#include" in unclosed.text or is_triton(unclosed.text)
    )  # a new version had begun


def _compiles(block: Block) -> bool:
    try:
        ast.parse(block.text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def parse_ideas(text: str) -> list[ProposedIdea]:
    """The ideas of the last JSON that holds any, fenced or bare."""
    if len(answer := _answer(text)) > MAX_IDEAS_TEXT:
        raise ReplyError(f"the reply is over the limit of {MAX_IDEAS_TEXT:,} characters for ideas")
    for part in [*(block.text for block in reversed(blocks(answer))), answer]:
        if ideas := _ideas_in(part):
            return ideas
    raise ReplyError('the reply has no ideas in the form {"ideas": [{"title": …, "category": …, "rationale": …}]}')


def _answer(text: str) -> str:
    answer = after_thinking(text)
    if answer is None:
        raise ReplyError("the reply was cut off while the model was still thinking. Raise the output cap")
    if answer.count("\n") > MAX_LINES:
        raise ReplyError(f"the reply is over the limit of {MAX_LINES:,} lines")
    return answer


def _ideas_in(text: str) -> list[ProposedIdea]:
    starts = list(_IDEAS_START.finditer(text))
    places = [start.start() for start in starts if "ideas" in start[0].lower()]
    lists = [text[start:end] for start, end in itertools.pairwise([*places, len(text)])]
    if starts and not lists:  # a bare array, or one object after another
        rest = text[starts[0].start() :]
        lists = [rest if rest.startswith("[") else f"[{rest}"]
    for part in reversed(lists):
        try:
            ideas = list(itertools.islice(_collect(_load(part)), MAX_IDEAS))
        except JsonTooDeepError:
            raise ReplyError(f"the reply's JSON is nested deeper than the limit of {MAX_DEPTH}") from None
        if ideas:
            return list({idea.title.casefold(): idea for idea in ideas}.values())
    return []


def _load(text: str) -> object:
    """The JSON at the start of the text, mended if need be."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    return read_loose_json(text)


def _collect(value: object, listed: bool = False, depth: int = 0) -> Iterator[ProposedIdea]:
    """`listed` is whether this is inside the list under "ideas", where a bare string is an idea too."""
    if depth > MAX_DEPTH:
        raise JsonTooDeepError
    if isinstance(value, list):
        for item in value:
            yield from _collect(item, listed, depth + 1)
    elif isinstance(value, str) and listed:
        yield from _idea({"title": value})
    elif isinstance(value, dict):
        fields = {str(key).strip().lower(): item for key, item in value.items()}
        inner = fields.get("ideas")
        yield from _collect(inner, isinstance(inner, list), depth + 1) if "ideas" in fields else _idea(fields)


def _idea(fields: dict[str, object]) -> list[ProposedIdea]:
    title = " ".join(_field(fields, "title", "name", "idea").split())[:MAX_TITLE]
    if not any(char.isalnum() for char in title):  # the prompt's own example, sent back
        return []
    named = re.search("|".join(CATEGORIES).replace("parallelism", "parallel"), _field(fields, "category").lower())
    category = next(category for category in CATEGORIES if category.startswith(named[0])) if named else ""
    return [ProposedIdea(title, category, _field(fields, "rationale", "description", "reason")[:MAX_RATIONALE])]


def _field(fields: dict[str, object], *names: str) -> str:
    value = next((fields[name] for name in names if fields.get(name)), "")
    parts = value if isinstance(value, list) else [value]
    return " ".join(part for part in parts if isinstance(part, str)).strip().encode(errors="replace").decode()
