"""Judges a machine's facts. Each rule is a pure function, and every failure comes with its fix."""

from collections.abc import Callable, Iterator

from kerneltui.cli.doctor.finding import Finding
from kerneltui.cli.doctor.machine import Machine, Version, parse_version
from kerneltui.hardware.targets import CPU, CUDA, NO_IPC, NO_SLICE, TARGETS
from kerneltui.records.hardware import TargetName

Rule = Callable[[Machine], Iterator[Finding]]

OLDEST_TORCH = (2, 11)
OLDEST_GCC = (11,)
LEAST_BYTES = 50 << 20
ENOUGH_BYTES = 1 << 30
_TORCH_BUILDS = "pytorch.org/get-started has the command for each CUDA release"


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _get_nvcc(machine: Machine) -> str:
    cuda = machine.torch_cuda or machine.driver_cuda or (13, 0)
    if cuda < (13,):  # NVIDIA's wheels hold nvcc only from CUDA 13 on
        return f"Install the CUDA {_dotted(cuda)} toolkit, and set CUDA_HOME to its folder"
    return f"Run `pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={_dotted(cuda)}.*'`, or set CUDA_HOME"


def driver(machine: Machine) -> Iterator[Finding]:
    if machine.driver and machine.wsl:
        yield Finding("driver", "failed", NO_IPC, "Search on a machine that runs Linux itself, or use --target cpu")
    elif machine.driver:
        yield Finding("driver", "ok", f"{machine.driver}, for CUDA up to {_dotted(machine.driver_cuda)}")
    elif machine.driver_outdated:
        yield Finding("driver", "failed", "the NVIDIA driver was updated while it was loaded", "Reboot")
    else:
        fix = "Install NVIDIA's driver until `nvidia-smi` works. Start a container with `--gpus all`"
        yield Finding("driver", "failed", f"no NVIDIA driver answers ({machine.driver_error})", fix)


def gpus(machine: Machine) -> Iterator[Finding]:
    for gpu in machine.gpus:
        yield Finding("GPU", "ok", ", ".join(filter(None, [f"{gpu.label}: {gpu.name}", gpu.arch])))
    if machine.driver and not machine.gpus:
        if machine.without_slices:
            index = machine.without_slices[0]
            fix = f"Make one with `sudo nvidia-smi mig -i {index} -cgi PROFILE -C`, or ask the scheduler for one"
            yield Finding("GPU", "failed", NO_SLICE, fix)
        elif machine.visible is None:
            yield Finding("GPU", "failed", "the driver shows no GPU", "On a cluster, ask the scheduler for one")
        else:
            fix = "Unset it, or give it a number that `nvidia-smi -L` lists"
            yield Finding("GPU", "failed", f"CUDA_VISIBLE_DEVICES={machine.visible!r} hides every GPU", fix)


def compute_mode(machine: Machine) -> Iterator[Finding]:
    taken = [gpu for gpu in machine.gpus if gpu.exclusive]
    for gpu in taken:
        yield Finding(
            "compute mode",
            "failed" if len(taken) == len(machine.gpus) else "warning",
            f"{gpu.label} allows one process at most, and a judge with its runner makes two",
            f"Run `sudo nvidia-smi -i {gpu.label.removeprefix('GPU ')} -c DEFAULT`, or choose another with --gpus",
        )
    if machine.gpus and not taken:
        yield Finding("compute mode", "ok", "processes may share a card")


def torch(machine: Machine) -> Iterator[Finding]:
    if parse_version(machine.torch) >= OLDEST_TORCH:
        yield Finding("torch", "ok", machine.torch)
    else:
        detail = f"torch {machine.torch} is too old" if machine.torch else "torch is not installed"
        yield Finding("torch", "failed", detail, f"Run `pip install 'torch>={_dotted(OLDEST_TORCH)}'`")


def torch_cuda(machine: Machine) -> Iterator[Finding]:
    built, most = machine.torch_cuda, machine.driver_cuda
    if not built:
        fix = f"Install a CUDA build: {_TORCH_BUILDS}"
        yield Finding("torch's CUDA", "failed", "the installed torch is built without CUDA", fix)
    elif most and built[0] > most[0]:
        detail = f"torch is built for CUDA {_dotted(built)}, and the driver goes up to {_dotted(most)}"
        fix = f"Update the driver, or install a torch for CUDA {most[0]}: {_TORCH_BUILDS}"
        yield Finding("torch's CUDA", "failed", detail, fix)
    else:
        yield Finding("torch's CUDA", "ok", _dotted(built))


def _builds_for(arch: str, version: Version, listed: tuple[str, ...]) -> bool:
    """From Hopper on, kernels are built for the `a` variant. nvcc 11.8 lists sm_90, and lacks sm_90a."""
    return (not listed or arch in listed) and (parse_version(arch) < (90,) or version >= (12,))


def nvcc(machine: Machine) -> Iterator[Finding]:
    tool = machine.nvcc
    if not tool or not tool.version:
        detail = f"{tool.path} does not start" if tool else "nvcc was not found"
        yield Finding("nvcc", "failed", detail, _get_nvcc(machine))
        return
    named = f"nvcc {_dotted(tool.version)} ({tool.path})"
    unknown = [gpu for gpu in machine.gpus if gpu.arch and not _builds_for(gpu.arch, tool.version, machine.nvcc_archs)]
    if machine.driver_cuda and tool.version[0] > machine.driver_cuda[0]:
        detail = f"what {named} builds cannot run on a driver for CUDA {_dotted(machine.driver_cuda)}"
        fix = f"Update the driver, or set CUDA_HOME to a CUDA {machine.driver_cuda[0]} toolkit"
        yield Finding("nvcc", "failed", detail, fix)
    elif unknown:
        too_new = parse_version(unknown[0].arch) < min(map(parse_version, machine.nvcc_archs), default=())
        yield Finding(
            "nvcc",
            "failed" if len(unknown) == len(machine.gpus) else "warning",
            f"{named} is too {'new' if too_new else 'old'} to build for {unknown[0].name} ({unknown[0].arch})",
            f"Set CUDA_HOME to {'an older' if too_new else 'a newer'} CUDA toolkit",
        )
    elif machine.torch_cuda and tool.version[0] != machine.torch_cuda[0]:
        detail = (
            f"{named} does not match torch's CUDA {_dotted(machine.torch_cuda)}, so load_inline candidates may fail"
        )
        yield Finding("nvcc", "warning", detail, _get_nvcc(machine))
    else:
        yield Finding("nvcc", "ok", named)


def triton(machine: Machine) -> Iterator[Finding]:
    if machine.triton_lacks:
        yield Finding("Triton", "note", "only kernels in Triton need it", machine.triton_lacks)
    elif machine.triton:
        yield Finding("Triton", "ok", machine.triton)


def host_compiler(machine: Machine) -> Iterator[Finding]:
    tool, fix = machine.cxx, "Install g++ 11 or later (`sudo apt install g++`), or name one in CXX"
    if not tool or not tool.banner:
        yield Finding("compiler", "failed", f"{tool.path} does not start" if tool else "no C++ compiler was found", fix)
    elif "clang" not in tool.banner and () < tool.version < OLDEST_GCC:
        yield Finding("compiler", "warning", f"{tool.banner} lacks parts of C++20, which cpu kernels use", fix)
    else:
        yield Finding("compiler", "ok", f"{tool.banner} ({tool.path})")


def sandbox(machine: Machine) -> Iterator[Finding]:
    if not machine.seccomp:
        yield Finding("sandbox", "failed", "libseccomp is not installed", "Run `sudo apt install libseccomp2`")
    elif machine.landlock:
        yield Finding("sandbox", "ok", f"Landlock {machine.landlock}")
    else:
        detail = "this kernel offers no Landlock, so a candidate can read and write wherever you can"
        yield Finding("sandbox", "warning", detail, "Use Linux 5.13 or later with Landlock on, or run in a container")


def disks(machine: Machine) -> Iterator[Finding]:
    for folder in machine.folders:
        detail = f"{folder.free_bytes / 2**30:.2f} GiB free for {folder.holds} in {folder.path}"
        if not folder.writable:
            detail = f"{folder.path}, the folder for {folder.holds}, cannot be written"
            yield Finding("disk", "failed", detail, f"Set {folder.variable} to a folder of your own")
        elif folder.free_bytes < ENOUGH_BYTES:
            fix = f"Free some space, or set {folder.variable} to a folder on another disk"
            yield Finding("disk", "failed" if folder.free_bytes < LEAST_BYTES else "warning", f"only {detail}", fix)
        else:
            yield Finding("disk", "ok", detail)


_FOR_CARDS: tuple[Rule, ...] = (driver, gpus, compute_mode, torch, torch_cuda, nvcc, triton)
_FOR_ALL: tuple[Rule, ...] = (host_compiler, sandbox, disks)


def examine(machine: Machine, target: TargetName) -> list[Finding]:
    rules = (*(_FOR_CARDS if TARGETS[target].uses_card else [torch]), *_FOR_ALL)
    return [finding for rule in rules for finding in rule(machine)]


def intended_target(machine: Machine) -> TargetName:
    """The target that this machine could serve. A card that does not work is a fault to report, not a cpu machine."""
    hidden_on_purpose = machine.visible in ("", "-1")
    return (CUDA if (machine.has_card or machine.driver) and not hidden_on_purpose else CPU).name
