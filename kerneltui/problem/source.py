"""Finds and reads a problem. None of its code runs here."""

import ast
import difflib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from kerneltui import paths
from kerneltui.problem.ranges import read_ranges
from kerneltui.problem.sizes import cpu_sizes, parse_sizes
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from kerneltui.text import MAX_SOURCE_BYTES, decode_source, parse_python, read_source

REQUIRED = {"Model": "class Model", "get_inputs": "get_inputs()", "get_init_inputs": "get_init_inputs()"}
MAX_FILES = 500  # that a problem imports from beside it
MAX_TOTAL_BYTES = 10_000_000
BLOCK_RUNTIME, CONTEXT_FILE = "block_runtime", "context.md"  # beside a problem that a profile wrote
CALLS_FILE, WEIGHTS_FILE = "recorded.pt", "weights.pt"  # its recorded tensors
_DEEPEST_PACKAGE = 32


class LoadedProblem(NamedTuple):
    problem: Problem
    data_dir: str  # where the files in `problem.needs` are; empty when it needs none


def shipped_problems() -> list[str]:
    return sorted(path.parent.name for path in paths.shipped("problems").glob("*/problem.py"))


def load_problem(
    spec: str,
    sets: Sequence[str] = (),
    also: Sequence[str] = (),
    confirm: Callable[[str, str], bool] | None = None,
    ranges: Sequence[str] = (),
) -> LoadedProblem:
    """Read a shipped name, a path or an https URL. `confirm(url, source)` must agree before a URL is used."""
    folder = None
    if "://" in spec:
        name, source = PurePosixPath(urlsplit(spec).path).stem or "problem", _fetch(spec)
    else:
        path = find_problem(spec)
        folder, source = path.parent, read_source(path)
        name = folder.name if path.name == "problem.py" else path.stem
    tree = parse_source(source, spec)
    defined = defined_names(tree)
    if missing := [label for key, label in REQUIRED.items() if not defined & {key, "*"}]:
        raise InputError(f"{spec} lacks {' and '.join(missing)}. `kerneltui new PATH` writes a starter problem")
    cpu_sizes(tree)
    sizes = {key: value for text in sets for key, value in parse_sizes(text, tree, "--set").items()}
    shapes = tuple(parse_sizes(text, tree, "--also") for text in also)
    spans, sizes = read_ranges(tree, ranges, sizes)
    if folder is None and not (confirm and confirm(spec, source)):
        raise InputError(f"{spec} was not confirmed, so it did not run. Save it, read it, and give its path")
    files, needs = companions(tree, folder) if folder else ({}, ())
    problem = Problem(name, source, files, needs, sizes, shapes, spans)
    if is_block(problem) and (gone := {CALLS_FILE, WEIGHTS_FILE} & set(_strings(tree)) - set(needs)):
        raise InputError(f"{spec} lacks its recorded tensors in {min(gone)}. `kerneltui profile` makes them again")
    if folder and is_block(problem) and os.path.isfile(folder / CONTEXT_FILE):
        problem = msgspec.structs.replace(problem, context=read_source(folder / CONTEXT_FILE))
    return LoadedProblem(problem, str(folder) if needs else "")


def is_block(problem: Problem) -> bool:
    return f"{BLOCK_RUNTIME}/__init__.py" in problem.files


def shown_files(problem: Problem) -> dict[str, str]:
    """The files beside a problem that a model should read. A block's `context` stands for all of its."""
    return {} if is_block(problem) else problem.files


def parse_source(source: str, name: str) -> ast.Module:
    try:
        return parse_python(source)
    except SyntaxError as error:
        raise InputError(f"{name}{f', line {error.lineno}' if error.lineno else ''}: {error.msg}") from error


def find_problem(spec: str) -> Path:
    path = Path(spec).expanduser().absolute()
    if os.path.isfile(path):
        return path
    if spec in shipped_problems():
        return paths.shipped("problems") / spec / "problem.py"
    if os.path.isfile(path / "problem.py"):
        return path / "problem.py"
    if os.path.isdir(path):
        raise InputError(f"the folder {spec} holds no problem.py")
    near = difflib.get_close_matches(spec, shipped_problems(), 1)
    advice = f"Did you mean {near[0]}?" if near else "`kerneltui problems` lists the shipped ones"
    raise InputError(f"{spec} is neither a file nor a shipped problem. {advice}")


def _fetch(url: str) -> str:
    import httpx2

    if not url.startswith("https://"):
        raise InputError(f"{url}: a problem's URL must start with https://")
    data = b""
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=20) as response:
            if response.url.scheme != "https":
                raise InputError(f"{url} redirects to an address without https")
            if not response.is_success:
                raise InputError(f"cannot fetch {url}: HTTP {response.status_code}")
            if "html" in response.headers.get("content-type", ""):
                raise InputError(f"{url} is a web page. Give the address of the raw Python file")
            for chunk in response.iter_bytes():
                if len(data := data + chunk) > MAX_SOURCE_BYTES:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise InputError(f"cannot fetch {url}: {error}") from error
    return decode_source(data, url)


def defined_names(tree: ast.Module) -> set[str]:
    """It holds "*" if the file imports all of another's names."""
    return set(_defined(tree))


def _defined(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name


def _imported(tree: ast.Module, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = base + tuple(node.module.split(".")[:_DEEPEST_PACKAGE] if node.module else ())
            yield from ((*module, alias.name) for alias in node.names)


def companions(tree: ast.Module, folder: Path) -> tuple[dict[str, str], tuple[str, ...]]:
    """The Python files beside the problem that it imports, and the data files there that it names."""
    files: dict[str, str] = {}
    needs: set[str] = set()
    waiting: list[tuple[ast.Module, tuple[str, ...]]] = [(tree, ())]
    while waiting:
        tree, package = waiting.pop()
        needs |= {text for text in set(_strings(tree)) if _is_data(folder, text)}
        for parts in dict.fromkeys(_imported(tree, package)):
            for name in _files_of(parts, folder):
                if name not in files:
                    files[name] = read_source(folder / name)
                    if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_TOTAL_BYTES:
                        raise InputError(
                            f"the problem imports over {MAX_FILES} files or {MAX_TOTAL_BYTES // 10**6} MB from "
                            f"{folder}. Install that code as a package, and move the problem to a folder of its own"
                        )
                    waiting.append((parse_source(files[name], name), PurePosixPath(name).parts[:-1]))
    return files, tuple(sorted(needs))


def _files_of(module: tuple[str, ...], folder: Path) -> Iterator[str]:
    """Those in the folder that importing a dotted name would run."""
    stem = PurePosixPath()
    for part in module:
        stem /= part
        yield from (name for name in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(folder / name))
        if not os.path.isdir(folder / stem):
            return


def _is_data(folder: Path, text: str) -> bool:
    name = PurePosixPath(text)
    if not 0 < len(text) < 200 or not text.isprintable() or name.is_absolute() or ".." in name.parts:
        return False
    return bool(name.parts) and os.path.exists(folder / name)


def absolute_paths(problem: Problem) -> set[str]:
    """The strings in a problem's files that may be absolute paths."""
    found = set()
    for name, source in {problem.name: problem.source, **problem.files}.items():
        with suppress(InputError):  # running it will say so
            found |= {text for text in _strings(parse_source(source, name)) if text.startswith(("/", "~/"))}
    return {os.path.expanduser(text) for text in found if text.isprintable()}


def _strings(tree: ast.Module) -> Iterator[str]:
    return (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
