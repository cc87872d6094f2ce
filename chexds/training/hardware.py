"""Getting the most from the device at hand."""

import ctypes
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import nn

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_precision(setting: str, device: torch.device) -> str:
    """`auto` is the half precision that the hardware computes in. Emulating one is slower than float32."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else "fp32"


@cache
def tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # Every training step has the same shapes.
        # A CUDA graph cannot be captured on the default stream, and DDP stays on the stream on which it was made.
        torch.cuda.synchronize(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
    elif platform.libc_ver()[0] == "glibc":
        # glibc hands large blocks back to the kernel when they are freed, so each step would fault them in again.
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def move[Module: nn.Module](model: Module, device: torch.device) -> Module:
    """Networks from outside timm keep their memory layout, as their code may depend on it."""
    moved = model.to(device)
    return moved.to(memory_format=torch.channels_last) if getattr(model, "is_timm", True) else moved


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def scoring_batch(training_batch: int, device: torch.device) -> int:
    """Scoring stores no activations, and a GPU waits less on launches with more images at once."""
    return 4 * training_batch if device.type == "cuda" else training_batch


def cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.machine()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
