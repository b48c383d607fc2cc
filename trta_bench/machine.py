"""What this machine offers: device, native precision, loader processes, and a description."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def choose_device(name: str) -> torch.device:
    if name == "auto":  # not MPS, which cannot run live
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda"):  # `deterministic` needs this from before cuBLAS starts
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"the device {name!r} is not available here: try --device cpu") from None


def choose_precision(name: str, device: torch.device) -> str:
    """Emulated bfloat16 is up to three times slower than float32, so `auto` asks for native."""
    if name != "auto":
        return name
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        flags = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        native = any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16"))
        if flags.get("bf16") and torch.backends.mkldnn.is_available():
            # ARM's instructions are used only through oneDNN, which Apple's builds lack.
            native = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "bf16" if native else "fp32"


def choose_workers(device: torch.device) -> int:
    """On a CPU, loader processes would take their time from the model."""
    return 0 if device.type == "cpu" else min(8, torch.get_num_threads() - 1)


def keep_freed_memory() -> None:
    """Have glibc reuse freed pages instead of faulting in new ones for every large tensor.

    It changes the whole process for good, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in {trim_threshold: -1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def deterministic() -> Iterator[None]:
    """CUDA kernels that repeat exactly. PyTorch warns of an operation that has none."""
    enabled, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode(enabled or "warn")
    torch.backends.cudnn.benchmark = False
    try:
        with sdpa_kernel(SDPBackend.MATH):  # fused attention's gradients vary in this mode
            yield
    finally:
        torch.set_deterministic_debug_mode(enabled)
        torch.backends.cudnn.benchmark = benchmark


def synchronize(device: torch.device) -> None:
    """Wait for the caller's stream alone; waiting for the device would stall the adapter too."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()


def hardware(device: torch.device) -> str:
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    host = f"{cpu}, {os.cpu_count()} cores, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name(device)}; {host}" if device.type == "cuda" else host


def describe(device: torch.device) -> dict[str, object]:
    return {"versions": versions(), "hardware": hardware(device)}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("trta", "torch", "torchvision", "timm", "numpy", "pillow"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found
