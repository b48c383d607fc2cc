"""What this machine offers: device, native precision, loader processes, and a description."""

import ctypes
import os
import platform
from importlib.metadata import PackageNotFoundError, version

import torch


def choose_device(name: str) -> torch.device:
    if name == "auto":  # not MPS, which cannot run live
        name = "cuda" if torch.cuda.is_available() else "cpu"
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
        native = any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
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
