"""Loads the problem and model.py. Their `import kernel` and `import problem` stay private, so exports can coexist."""

import builtins
import functools
import itertools
import json
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from .. import binding
from ..instances import init_arguments
from ..library import find_library
from ..triton_setup import start_triton
from .nests import fresh_copy, substitute

FOLDER = Path(__file__).parents[2]
MANIFEST: dict[str, Any] = json.loads((FOLDER / "manifest.json").read_text("utf-8"))
PACKAGE = __name__.rsplit(".", 3)[0]
TARGET: str = MANIFEST["target"]  # a type of torch device
ON_GPU: bool = MANIFEST["on_gpu"]
BACKWARD: bool = MANIFEST["backward"]  # it was verified in training mode, with its gradients
STATISTICS: list[str] = MANIFEST["statistics"]  # the buffers that forward then updates
RANGES: dict[str, tuple[int, int]] = {name: (low, high) for name, (low, high) in MANIFEST["ranges"].items()}
_numbers = itertools.count()
_spare_candidates: dict[tuple[int, torch.device], list[Any]] = {}


class Namespace:
    """The problem at one shape, with the files that it imports."""

    def __init__(self, shape: int) -> None:
        self._name = f"{__name__}_{next(_numbers)}"
        self._paths = {"problem": FOLDER / "reference" / f"shape_{shape}.py", "model": FOLDER / "model.py"}
        self._kernel: ModuleType | None = None
        sys.modules[self._name] = ModuleType(self._name)

    @property
    def problem(self) -> Any:
        return self._load("problem", self._paths["problem"])

    def candidate(self, device: torch.device) -> Any:
        """The class in model.py."""
        if MANIFEST["triton"]:
            with torch.cuda.device(device) if ON_GPU else nullcontext():
                start_triton(ON_GPU)
        if MANIFEST["triton"] and MANIFEST["kernel"]:
            tuned = binding.python_values(MANIFEST["macros"])
            self._kernel = self._load("kernel_of_candidate", FOLDER / MANIFEST["kernel"], tuned)
        else:
            self._kernel = _load_kernel(device)
        return self._load("model_of_candidate", self._paths["model"]).ModelNew

    def _find(self, name: str) -> Path | None:
        base = FOLDER.joinpath("reference", *name.split("."))
        paths = [self._paths[name]] if name == "problem" else [base.with_suffix(".py"), base / "__init__.py", base]
        return next((path for path in paths if path.exists()), None)

    def _load(self, name: str, path: Path, defined: Mapping[str, object] | None = None) -> Any:
        full_name = f"{self._name}.{name}"
        if full_name not in sys.modules:
            module = sys.modules[full_name] = ModuleType(full_name)
            is_package = path.is_dir() or path.name == "__init__.py"
            vars(module).update(
                defined or {},
                __file__=str(path),
                __package__=full_name if is_package else full_name.rpartition(".")[0],
                __builtins__=vars(builtins) | {"__import__": self._import},
            )
            if path.is_file():
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return sys.modules[full_name]

    def _import(self, name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        if name == "kernel" and self._kernel:
            return self._kernel
        parts = name.split(".") if name else []
        if level:
            package = scope["__package__"].removeprefix(self._name).split(".")[1:]
            parts = package[: len(package) - level + 1] + parts
        elif not self._find(parts[0]):
            return builtins.__import__(name, scope, local, names, level)
        for wanted in [*(parts[: n + 1] for n in range(len(parts))), *([*parts, last] for last in names or ())]:
            if path := self._find(dotted := ".".join(wanted)):
                setattr(self._loaded(wanted[:-1]), wanted[-1], self._load(dotted, path))
        return self._loaded(parts if names else parts[:1])

    def _loaded(self, parts: list[str]) -> ModuleType:
        return sys.modules[".".join([self._name, *parts])]


@contextmanager
def as_judged(dtype: torch.dtype) -> Iterator[None]:
    """The default dtype and the working folder that the judge gave the problem's code."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        stack.enter_context(beside_data())
        yield


def beside_data() -> Any:
    """Makes the problem's relative paths find the data files that the user has put in the package."""
    folder = FOLDER / "reference"
    return chdir(folder) if any((folder / name).exists() for name in MANIFEST["needs"]) else nullcontext()


with as_judged(torch.float32):
    _main_problem = Namespace(0).problem
    DEFAULT_DTYPE = torch.get_default_dtype()  # a problem may set it
if torch.float32 != DEFAULT_DTYPE:
    torch.set_default_dtype(DEFAULT_DTYPE)
Reference: Any = _main_problem.Model


@functools.cache
def problem_at(shape: int) -> Any:
    with as_judged(DEFAULT_DTYPE):
        return Namespace(shape).problem if shape else _main_problem


@functools.cache
def _ranged_code() -> CodeType:
    path = FOLDER / "reference" / "shape_ranged.py"
    return compile(path.read_bytes(), path, "exec")


def problem_with(point: tuple[Any, ...]) -> Any:
    """A new run of the problem's file, with a value for each range. Call it inside `isolated`."""
    module = ModuleType(_main_problem.__name__)
    vars(module).update({name: vars(_main_problem)[name] for name in ("__file__", "__package__", "__builtins__")})
    vars(module)["__sizes__"] = dict(zip(RANGES, point, strict=True))
    exec(_ranged_code(), vars(module))
    return module


@contextmanager
def isolated() -> Iterator[None]:
    """For the problem's code, which may set a seed or draw numbers. The user's generators stay as they are."""
    with ExitStack() as stack:
        stack.enter_context(as_judged(DEFAULT_DTYPE))
        started = ON_GPU and torch.cuda.is_initialized()
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()) if started else []))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@functools.cache
def candidate_at(shape: int, device: torch.device, *sizes: object) -> Any:
    """The class in model.py, with globals of its own for any `sizes`. Raises BuildError, or whatever model.py does."""
    return _load_candidate(shape, device)


def private_candidate(shape: int, device: torch.device, owner: object) -> Any:
    """The same, with globals of model.py and of the library that nobody else uses while `owner` lives."""
    spare = _spare_candidates.setdefault((shape, device), [])
    candidate = spare.pop() if spare else _load_candidate(shape, device)
    weakref.finalize(owner, spare.append, candidate)
    return candidate


def _load_candidate(shape: int, device: torch.device) -> Any:
    with isolated(), torch.inference_mode(False):
        return Namespace(shape).candidate(device)


def random_state(device: torch.device) -> bytes:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return bytes(state.tolist())


def construct(model_class: Any, shape: int, device: torch.device, drawn_from: Mapping[str, bytes]) -> torch.nn.Module:
    """A model as the judge makes it. `drawn_from` holds a `random_state` by type of device; the user's is not moved."""

    def make() -> Any:
        arguments, keywords = init_arguments(problem_at(shape).get_init_inputs())
        for kind, state in drawn_from.items():
            tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
            if kind == "cpu":
                torch.set_rng_state(tensor)
            elif kind == device.type:
                torch.cuda.set_rng_state(tensor, device)
        return model_class(*arguments, **keywords)

    with torch.inference_mode(False), torch.no_grad():
        model: torch.nn.Module = _made_on(device, make)
        return model.to(device).train(BACKWARD).requires_grad_(False)


def draw_inputs(shape: int, device: torch.device, point: tuple[int, ...] = ()) -> list[Any]:
    """The problem's own inputs, with the strides that it gives them."""
    with isolated() if point else nullcontext():
        problem = problem_with(point) if point else problem_at(shape)
    inputs = _made_on(device, problem.get_inputs, keep_random_state=False)
    return list(substitute(inputs, torch.Tensor, lambda tensor: fresh_copy(tensor.detach(), device)))


def _made_on(device: torch.device, make: Callable[[], Any], keep_random_state: bool = True) -> Any:
    devices = [device] if device.type == "cuda" else []
    with as_judged(DEFAULT_DTYPE), torch.random.fork_rng(devices, enabled=keep_random_state):
        with suppress(RuntimeError, TypeError), device:
            return make()
        with torch.device("cpu"):  # some code works only there
            return make()


def _load_kernel(device: torch.device) -> ModuleType | None:
    """A library of its own. None for a KernelBench-style candidate, which builds itself."""
    if not MANIFEST["kernel"]:
        return None
    arch = None
    if ON_GPU:
        major, minor = torch.cuda.get_device_capability(device)
        arch = f"{major}{minor}{'a' if major >= 9 else ''}"
    path = find_library(FOLDER / MANIFEST["kernel"], MANIFEST["flags"], arch)
    return binding.load(str(path), MANIFEST["prototypes"], MANIFEST["macros"], TARGET)
