"""The environment of the processes that run a problem, a candidate or a compiler.

Keys have too many names to list, so every function here lists what stays.
"""

import os
from pathlib import Path

_TOOLCHAIN = ("PATH", "LANG", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "PYTHONPATH", "PYTHONHOME", "CC", "CXX")
_TOOLCHAIN_PREFIXES = (
    "LC_",
    "CUDA_",
    "CUDNN_",
    "CUBLAS_",
    "NVCC_",
    "NVIDIA_TF32",
    "OMP_",
    "MKL_",
    "PYTORCH_",
    "TORCH_",
    "TRITON_PTXAS_",
    "TRITON_LIBCUDA_",
)
_BUILD_CACHES = (
    "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR",
    "CCACHE_DIR",
)  # fmt: skip
_MODEL_CACHES = (
    "XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_ASSETS_CACHE",
    "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME", "MODELSCOPE_CACHE",
)  # fmt: skip
_TOKEN_PLACES = ("HF_TOKEN_PATH", "XDG_CONFIG_HOME")  # the sandbox must know them to keep them out
_DOWNLOAD_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_DOWNLOAD_SETTINGS = (
    "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy",
    "SSL_CERT_DIR", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_DATASETS_OFFLINE",
    "TRANSFORMERS_OFFLINE",
)  # fmt: skip


def toolchain_environment() -> dict[str, str]:
    """What compilers and torch need."""
    names = (name for name in os.environ if name in _TOOLCHAIN or name.startswith(_TOOLCHAIN_PREFIXES))
    return {name: os.environ[name] for name in names}


def scratch_environment(scratch: Path) -> dict[str, str]:
    """Sends temporary files and compiled code to a scratch folder."""
    return {"TMPDIR": str(scratch)} | {name: str(scratch / name.lower()) for name in _BUILD_CACHES}


def tool_environment(scratch: Path) -> dict[str, str]:
    """For a compiler or a profiler, which has no business in the user's home."""
    return toolchain_environment() | scratch_environment(scratch) | {"HOME": str(scratch)}


def model_cache_environment() -> dict[str, str]:
    """Where a problem finds the user's downloaded weights. Only paths, so a runner may know them."""
    return {"HOME": os.path.expanduser("~")} | _paths(_MODEL_CACHES + _TOKEN_PLACES)


def download_environment() -> dict[str, str]:
    """What a problem needs to fetch weights. A proxy's address may hold a password, so no runner gets these."""
    return {name: os.environ[name] for name in _DOWNLOAD_SETTINGS if name in os.environ} | _paths(_DOWNLOAD_FILES)


def offline_environment(scratch: Path) -> dict[str, str]:
    """Without these, a confined process would retry the hub for minutes, and fail on the token that it cannot read."""
    return {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1", "HF_TOKEN_PATH": str(scratch / "no-token")}


def _paths(names: tuple[str, ...]) -> dict[str, str]:
    """Made absolute, since the process runs in another folder."""
    values = {name: os.path.expandvars(os.environ[name]) for name in names if os.environ.get(name)}
    return {name: value if value.startswith("~") else str(Path(value).absolute()) for name, value in values.items()}
