"""Selection of the device, the precision and the thread count."""

import logging

import torch

from srcmtm.common.errors import SrcmtmError
from srcmtm_kernels.native import load_cpu_module

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIN_COMPUTE_CAPABILITY = (7, 5)  # The oldest architecture that the kernels are built for.
_MAX_THREADS = 1024  # SentencePiece's limit.


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """`auto` selects a supported GPU if there is one. `local_rank` offsets the GPU index."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device_type, colon, suffix = name.partition(":")
    if name != "auto" and (device_type != "cuda" or (colon and not suffix.isdecimal())):
        raise SrcmtmError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(suffix or 0) + (local_rank or 0)
    if index >= (gpu_count := torch.cuda.device_count()):
        raise SrcmtmError(f"device cuda:{index} is absent: torch sees {gpu_count} GPUs")
    capability = torch.cuda.get_device_capability(index)
    if capability >= MIN_COMPUTE_CAPABILITY:
        return torch.device("cuda", index)
    actual, needed = (f"{major}.{minor}" for major, minor in (capability, MIN_COMPUTE_CAPABILITY))
    error = f"cuda:{index} has compute capability {actual}, and the kernels need {needed} or later"
    if name != "auto" or local_rank:  # The ranks of a run cannot mix CPUs and GPUs.
        raise SrcmtmError(error)
    logging.getLogger("srcmtm").warning(f"{error}: using the CPU")
    return torch.device("cpu")


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` selects bf16 if the hardware supports it, else fp16 on a GPU and fp32 on a CPU."""
    is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    if precision == "bf16" and is_old_gpu:
        raise SrcmtmError(f"precision bf16 needs compute capability 8.0: use fp16 on {device}")
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != "auto":
        raise SrcmtmError(f"precision must be one of auto, {', '.join(DTYPES)}, not {precision!r}")
    if device.type == "cuda":
        return torch.float16 if is_old_gpu else torch.bfloat16
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    return torch.bfloat16 if has_bf16 else torch.float32


def choose_inference_precision(
    precision: str, device: torch.device, is_packed: bool
) -> tuple[str, torch.dtype]:
    """Returns the precision's name and the dtype of eager ops. Packed weights default to int8."""
    if precision == "int8" and not is_packed:
        raise SrcmtmError(
            "precision int8 needs the CPU's kernels, and a head size and model.feed_forward that "
            "are multiples of 16"
        )
    has_int8_simd = load_cpu_module().detect_instruction_set() != "portable"
    if precision == "int8" or (precision == "auto" and is_packed and has_int8_simd):
        return "int8", torch.float32
    dtype = choose_dtype(precision, device)
    return get_precision_name(dtype), dtype


def get_precision_name(dtype: torch.dtype) -> str:
    return next(name for name in DTYPES if DTYPES[name] == dtype)


def set_thread_count(threads: int) -> None:
    """0 keeps torch's default."""
    if not 0 <= threads <= _MAX_THREADS:
        raise SrcmtmError(f"threads must be from 0 to {_MAX_THREADS}, not {threads}")
    if threads:
        torch.set_num_threads(threads)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        message in str(error) for message in ("can't allocate memory", "std::bad_alloc")
    )
