"""Changes to Triton in a process that runs a candidate: where it compiles, and what is seen of its launches."""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.utils._python_dispatch import _disable_current_modes

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.languages import TRITON
from kerneltui.judge.worker.runner.own_kernels import Meter
from kerneltui.judge.worker.runner.triton.compiler import FIRST_STAGE, Kernel, Launcher, Lowered
from kerneltui.runtime.triton_setup import allocate_in_every_thread

Ask = Callable[[bytes], bytes]  # an empty answer leaves the work to this process
_BENCH_MS = {"warmup": 5, "rep": 20}  # for each autotune configuration, under the device's lock. Triton takes 125


def may_use_triton(folder: Path) -> bool:
    """Whether the candidate there is worth the slow import."""
    named = (folder / TRITON.kernel_file).exists() or b"triton" in (folder / MODEL_FILE).read_bytes()
    return named and bool(importlib.util.find_spec("triton"))


def compile_through(ask: Ask) -> None:
    import triton
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.backends.compiler import Language
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime import build, cache

    add_stages, build_here = CUDABackend.add_stages, build._build

    def added(backend: Any, stages: dict[str, Any], options: Any, language: Any) -> None:
        add_stages(backend, stages, options, language)
        target, here, found = backend.target, dict(stages), dict[str, Any]()

        def stage(name: str, code: Any, metadata: dict[str, Any]) -> Any:
            if name == FIRST_STAGE:
                where = (target.backend, target.arch, target.warp_size)
                kernel = Kernel(code.str_nodebug(), where, vars(options), dict(get_cache_invalidating_env_vars()))
                if answer := ask(msgspec.msgpack.encode(kernel)):
                    lowered = msgspec.msgpack.decode(answer, type=Lowered)
                    found.update(lowered.stages)
                    metadata.update(lowered.metadata)
            return found[name] if found else here[name](code, metadata)

        if language == Language.TRITON:  # and not Gluon
            stages |= {name: functools.partial(stage, name) for name in here}

    def built(name: str, source: str, folder: str, *arguments: Any, **keywords: Any) -> Any:
        launcher = Launcher(name, Path(source).name, Path(source).read_text(encoding="utf-8"), arguments, keywords)
        if not (library := ask(msgspec.msgpack.encode(launcher))):
            return build_here(name, source, folder, *arguments, **keywords)
        Path(folder, f"{name}.so").write_bytes(library)
        return str(Path(folder, f"{name}.so"))

    CUDABackend.add_stages, build._build = added, built
    allocate_in_every_thread()
    cache.triton_key = lambda: triton.__version__  # it would hash 400 MB, for a folder that only this Triton uses


def meter_launches(meter: Meter, folder: Path) -> None:
    """Of the kernels that the candidate defines. Those of a library or of torch.compile are not its own."""
    from triton import knobs
    from triton.compiler.compiler import CompiledKernel

    @functools.cache
    def own(file: str) -> bool:
        return Path(file).is_relative_to(folder) and "torchinductor" not in file

    launcher_of = CompiledKernel.run.fget

    def run(kernel: Any) -> Any:
        """However it is launched: by name, by the autotuner, or through a handle that the candidate has kept."""
        launch, function = launcher_of(kernel), getattr(kernel.src, "fn", None)
        if not (function and own(function.fn.__code__.co_filename)):
            return launch
        meter.triton_spills[kernel.name] = 4 * getattr(kernel, "n_spills", 0)  # Triton counts words
        return meter.metered(launch, lambda *arguments: None)

    CompiledKernel.run = property(run)
    if knobs.runtime.interpret:
        from triton.runtime.interpreter import InterpretedFunction

        InterpretedFunction.run = meter.metered(_unwatched(InterpretedFunction.run), lambda *arguments, **named: None)


def _unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """What Triton does with PyTorch on its own account needs no guard bands, and is no work of the candidate's."""

    def call(*arguments: Any, **named: Any) -> Any:
        with _disable_current_modes():
            return function(*arguments, **named)

    return call


class Autotuning:
    """`triton.autotune` may choose otherwise on another day, so the judge has it run each configuration in turn."""

    def __init__(self) -> None:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.errors import OutOfResources, PTXASError
        from triton.testing import do_bench

        self.forced: int | None = None  # the place of the configuration that each kernel takes
        self.most = 0  # the configurations of the kernel that has most
        self.taken: dict[str, str] = {}  # the forced one, by kernel
        run, bench = Autotuner.run, _unwatched(Autotuner._bench)

        def briefly(tuner: Any, *arguments: Any, **named: Any) -> Any:
            if tuner._do_bench is None:
                tuner.do_bench = functools.partial(do_bench, **_BENCH_MS) if torch.cuda.is_available() else _once
            return bench(tuner, *arguments, **named)

        def chosen(tuner: Any, *arguments: Any, **named: Any) -> Any:
            self.most = max(self.most, len(configs := tuner.configs))
            if self.forced is not None and len(configs) > 1:
                tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
                usable = list(tuner.prune_configs(named))
                tuner.configs = [config := usable[self.forced % len(usable)]]
                try:
                    with suppress(OutOfResources, CompileTimeAssertionFailure, PTXASError):  # it is never chosen
                        tuner.pre_hook({**tuner.nargs, **named, **config.all_kwargs()}, reset_only=True)
                        result = run(tuner, *arguments, **named)
                        self.taken[tuner.base_fn.__name__] = str(config)
                        return result
                finally:
                    tuner.configs = configs
            return run(tuner, *arguments, **named)

        Autotuner.run, Autotuner._bench = chosen, briefly


def _once(launch: Callable[[], object], quantiles: tuple[float, ...]) -> list[float]:
    """The interpreter has no times worth comparing."""
    launch()
    return [0.0] * len(quantiles)
