"""The workload's process, from inside: it answers one request. See `workload.process`."""

import ast
import keyword
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import msgspec

from kerneltui.judge.worker.common.loading import explain
from kerneltui.records.errors import InputError
from kerneltui.text import read_source
from kerneltui.workload.process import REFUSAL, REPLY, REQUEST

T = TypeVar("T")


def reply_so_far(scratch: Path, reply: object) -> None:
    """It stands if the process ends before it gives another."""
    (part := scratch / f"{REPLY}.part").write_bytes(msgspec.json.encode(reply))
    part.replace(scratch / REPLY)


def serve(request_type: type[T], answer: Callable[[T], object]) -> NoReturn:
    """`answer` may raise InputError. Threads that the workload leaves behind do not keep the process."""
    scratch = Path(sys.argv.pop())
    try:
        request = msgspec.json.decode((scratch / REQUEST).read_bytes(), type=request_type)
        reply_so_far(scratch, answer(request))
    except InputError as error:
        (scratch / REFUSAL).write_text(str(error), "utf-8", "replace")
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def module_name(path: Path) -> str:
    """The file's own name, unless no import statement could use it, or it would hide another module."""
    usable = path.stem.isidentifier() and not keyword.iskeyword(path.stem) and path.stem not in ("problem", "kernel")
    loaded = sys.modules.get(path.stem)
    taken = path.stem in sys.stdlib_module_names or (loaded and getattr(loaded, "__file__", "") != str(path))
    return path.stem if usable and not taken else "workload_file"


def load(path: Path) -> Any:
    """Run the workload's file. Relative paths and imports start beside it. Raises InputError."""
    os.chdir(path.parent)
    sys.path.insert(0, str(path.parent))
    sys.argv[:] = [str(path)]
    sys.dont_write_bytecode = True
    name = module_name(path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    with blamed(path, "the workload"):
        exec(compile(ast.parse(read_source(path)), path, "exec"), vars(module))
    return module


@contextmanager
def blamed(path: Path, what: str) -> Iterator[None]:
    """Turns an error of the workload's own code into an InputError that gives its line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} fails: {explain(error, path.name)}") from error
