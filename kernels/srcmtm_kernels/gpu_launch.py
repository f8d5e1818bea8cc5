"""Launch options that all Triton kernels share."""


def get_launch_options(warps: int) -> dict[str, int]:
    # Triton 3.10 no longer fuses multiplies and adds by default.
    return {"num_warps": warps, "enable_fp_fusion": True}
