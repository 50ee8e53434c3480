"""What this process really loaded: versions, their files, and the settings that bear on results.

Libraries are asked only if they are already in the process, and only through calls that leave
CUDA uninitialised.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# In a built environment: the top-level modules of each package that its stack names.
PACKAGES_FILE = "rankcheck-packages.json"
# The real path of a swapped NCCL on this node, where only the node can follow links.
NCCL_VARIABLE = "RANKCHECK_NCCL"

_LIBRARIES = ("deepspeed", "torchao", "transformers", "accelerate", "transformer_engine")
_SETTINGS = (
    "NCCL_", "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "PYTORCH_", "CUDA_", "CUBLAS", "CUDNN_",
    "GLOO_", "NVTE_", "DS_", "LD_", "OMP_", "MKL_", "FI_", "OFI_", "UCX_", "NVSHMEM_",
    "NVIDIA_TF32_OVERRIDE", "USE_LIBUV",
)  # fmt: skip
_SYSTEM_NCCL_CONFIG = "/etc/nccl.conf"

Found = tuple[str, str] | None  # a version and its file


def loaded(device: Any) -> dict[str, Any]:
    """Report on this process. Whatever can't be learnt is left out."""
    report: dict[str, Any] = {
        "versions": {},
        "paths": {},
        "gpu": None,
        "gpu_uuid": None,
        "settings": {name: os.environ[name] for name in os.environ if name.startswith(_SETTINGS)},
        "nccl_config": {},
        "search": [str(folder) for folder in sys.path if os.path.isabs(folder)],
    }
    if NCCL_VARIABLE in os.environ:
        report["nccl_asked"] = os.environ[NCCL_VARIABLE]
    finders: dict[str, Callable[[], Found]] = {
        "python": lambda: (sys.version.split()[0], sys.executable),
        "torch": _torch,
        "cuda": _cuda,
        "nccl": _nccl,
        "cudnn": _cudnn,
        "driver": _driver,
    }
    for name, modules in _packages().items():
        finders.setdefault(name, partial(_package, name, modules))
    for name, find in finders.items():
        with contextlib.suppress(Exception):
            if found := find():
                report["versions"][name], report["paths"][name] = found
    with contextlib.suppress(Exception):
        report["nccl_config"] = _nccl_config()
    with contextlib.suppress(Exception):
        if device is not None and device.type == "cuda":
            properties = sys.modules["torch"].cuda.get_device_properties(device)
            report["gpu"] = properties.name
            report["gpu_uuid"] = f"GPU-{properties.uuid}"  # older torch has none
    return report


def _packages() -> dict[str, list[str]]:
    packages = {name: [name] for name in _LIBRARIES}
    with contextlib.suppress(OSError, ValueError):
        return {**json.loads(Path(sys.prefix, PACKAGES_FILE).read_text()), **packages}
    return packages


def _package(name: str, modules: list[str]) -> Found:
    for module in map(sys.modules.get, modules):
        if file := getattr(module, "__file__", None):
            path = os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file
            # The record beside the code: a search of sys.path could find a copy that is shadowed.
            records = [
                entry.removesuffix(".dist-info").partition("-")
                for entry in os.listdir(os.path.dirname(path))
                if entry.endswith(".dist-info")
            ]
            versions = [text for own, _, text in records if own.lower().replace(".", "_") == name]
            if len(versions) == 1:
                return versions[0], path
            return str(getattr(module, "__version__", "unknown")), path
    return None


def _torch() -> Found:
    torch = sys.modules["torch"]
    return str(torch.__version__), os.path.dirname(torch.__file__ or "")


class _SymbolInfo(ctypes.Structure):
    _fields_ = [
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    ]


def _function(name: str, *sonames: str) -> tuple[Any, str] | None:
    """The function that a call by this name reaches, and its file. Loads nothing."""
    # The global scope first, as the loader does: that is where a preloaded library wins.
    for soname in (None, *sonames):
        try:
            function = getattr(ctypes.CDLL(soname, os.RTLD_NOLOAD), name)
        except (OSError, AttributeError):
            continue
        info = _SymbolInfo()
        ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), ctypes.byref(info))
        return function, os.path.realpath(os.fsdecode(info.file))
    return None


def _ask(function: Any) -> int:
    number = ctypes.c_int()
    if status := function(ctypes.byref(number)):
        raise OSError(status, "the library gave no version")
    return number.value


def _dotted(number: int) -> str:
    # NCCL before 2.9 and cuDNN before 9 give the minor version one digit.
    major, rest = divmod(number, 10000 if number >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _nccl() -> Found:
    shared = None
    if found := _function("ncclGetVersion", "libnccl.so.2"):
        shared = _dotted(_ask(found[0])), found[1]
    torch: Any = sys.modules.get("torch")
    if not hasattr(getattr(torch, "_C", None), "_nccl_version"):
        return shared
    # Right only where NCCL is linked into torch: otherwise it is the version of the headers.
    running = torch.cuda.nccl.version() if shared is None else None
    with contextlib.suppress(Exception):
        running = torch.distributed.ProcessGroupNCCL.get_runtime_nccl_version()
    version = ".".join(map(str, running[:3])) if running else None
    if version and (shared is None or shared[0] != version):
        return version, os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so")
    return shared


def _cuda() -> Found:
    torch: Any = sys.modules["torch"]
    if not (built_for := torch.version.cuda):
        return None
    major = int(built_for.partition(".")[0])
    found = _function("cudaRuntimeGetVersion", f"libcudart.so.{major}", f"libcudart.so.{major}.0")
    if found is None:
        return built_for, os.path.dirname(torch.__file__)
    # Before CUDA 12, asking would initialise it.
    if major < 12:
        return built_for, found[1]
    number = _ask(found[0])
    return f"{number // 1000}.{number % 1000 // 10}", found[1]


def _cudnn() -> Found:
    found = _function("cudnnGetVersion", "libcudnn.so.9", "libcudnn.so.8")
    if found is None:
        return None
    # Calling it would make cuDNN load its other libraries, and abort if one is missing.
    path = found[1]
    if named := re.search(r"\.so\.(\d+\.\d+\.\d+)", path):
        return named[1], path
    header = Path(path).parents[1].joinpath("include", "cudnn_version.h").read_text()
    numbers = dict(re.findall(r"#define CUDNN_(MAJOR|MINOR|PATCHLEVEL) (\d+)", header))
    return "{MAJOR}.{MINOR}.{PATCHLEVEL}".format(**numbers), path


def _driver() -> Found:
    found = _function("cuDriverGetVersion", "libcuda.so.1")
    if found is None:
        return None
    # The file's name first: a forward-compatibility library is newer than the kernel's module.
    named = re.search(r"\.so\.(\d+\.\d+[.\d]*)$", found[1])
    return named[1] if named else Path("/sys/module/nvidia/version").read_text().strip(), found[1]


def _nccl_config() -> dict[str, str]:
    """The settings in NCCL's files. The user's file wins, and a set variable wins over both."""
    config = {}
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (_SYSTEM_NCCL_CONFIG, own):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            text = Path(path).read_text(errors="replace")
            config.update(reversed(re.findall(r"^([^#=\s]+)=(.*)$", text, re.MULTILINE)))
    return config
