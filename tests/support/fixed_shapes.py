"""Runs the command line on a CPU with a GPU's padding and prefetching, and logs the shapes."""

from srcmtm.cli.app import main
from srcmtm.data.prefetch import prefetch_map
from srcmtm.data.shapes import FixedShapes
from srcmtm.runtime.cuda.staging import compute_signature
from srcmtm.training.state import TrainState


def iter_batches(state):
    state.batcher = state.batcher._replace(shapes=FixedShapes())
    with (state.run.path / f"shapes-{state.group.rank}").open("w") as log:
        for batch, counts in prefetch_map(state._build_batch, range(state.max_updates)):
            print(compute_signature(batch), file=log)
            yield batch, counts


if __name__ == "__main__":
    TrainState.iter_batches = iter_batches
    main()
