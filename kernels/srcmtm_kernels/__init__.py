"""srcmtm's ops. Each subpackage has one op's wrapper, PyTorch reference and GPU kernels.

The wrappers of the ops that decoding uses import neither torch nor Triton, so that an exported
model can be traced without them.
"""

LAYER_NORM_EPSILON = 1e-5
