"""python thot_aligner.py hmm|ibm4 SOURCE TARGET: both directions, grow-diag-final-and."""

import sys
from pathlib import Path

import thot.alignment as thot


def train_models(method, sources, targets):
    """With Moses's schedule. Each model starts from the previous one, which must stay alive."""
    models = [thot.Ibm1AlignmentModel()]
    for pair in zip(sources, targets, strict=True):
        models[0].add_sentence_pair(*pair)
    stages = [(None, 5), (thot.HmmAlignmentModel, 5)]
    stages += [(thot.Ibm3AlignmentModel, 3), (thot.Ibm4AlignmentModel, 3)] * (method == "ibm4")
    for model_class, iterations in stages:
        models += [model_class(models[-1])] if model_class else []
        models[-1].start_training()
        for _ in range(iterations):
            models[-1].train()
        models[-1].end_training()
    return models


def main(method, *paths):
    sources, targets = (
        [line.split() for line in Path(path).read_text().splitlines()] for path in paths
    )
    forward, reverse = (
        train_models(method, sources, targets),
        train_models(method, targets, sources),
    )
    aligner = thot.SymmetrizedAligner(forward[-1], reverse[-1])
    aligner.heuristic = thot.SymmetrizationHeuristic.GROW_DIAG_FINAL_AND
    for _, matrix in aligner.get_best_alignments(sources, targets):
        print(*(f"{i}-{j}" for i, j in zip(*matrix.to_numpy().nonzero(), strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
