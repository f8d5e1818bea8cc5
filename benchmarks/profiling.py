"""A profile of GPU time by kernel."""

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_MAX_KERNELS = 45


def print_profile(workload, repeat_count):
    """Prints each kernel's time per repeat of `workload`. Returns the GPU's busy time in ms.

    Kernels can overlap, and then a kernel's time includes its wait for the previous one.
    """
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        workload()
        torch.cuda.synchronize()
    kernels = [item for item in profiler.key_averages() if item.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda kernel: -kernel.device_time_total)
    total = sum(kernel.device_time_total for kernel in kernels)
    print(f"\n{'µs':>10}{'%':>6}{'launches':>10}{'µs each':>10}")
    for kernel in kernels[:_MAX_KERNELS]:
        duration, count = kernel.device_time_total, kernel.count
        name = kernel.key.replace("at::native::", "")[:130]
        columns = f"{duration / repeat_count:10.0f}{100 * duration / total:6.1f}"
        print(f"{columns}{count / repeat_count:10.1f}{duration / count:10.1f}  {name}")
    launch_count = sum(kernel.count for kernel in kernels)
    print(f"{total / repeat_count:10.0f}{100:6}{launch_count / repeat_count:10.1f}")
    busy_time = end = 0
    spans = (item.time_range for item in profiler.events() if item.device_type == DeviceType.CUDA)
    for span in sorted(spans, key=lambda span: span.start):
        busy_time += max(span.end - max(span.start, end), 0)
        end = max(end, span.end)
    return busy_time / repeat_count / 1000
