"""The command line on the simulated GPU: python -m tests.support.simulated_gpu SUBCOMMAND ..."""

import os
import sys

from srcmtm.cli.app import main
from tests.support.simulated_gpu import SimulatedGpu

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which SimulatedGpu triggers.
with SimulatedGpu() as gpu, gpu.count_operations() as counts:
    try:
        main()
    finally:
        print(f"simulated GPU: {counts}", file=sys.stderr)
