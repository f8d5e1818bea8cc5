"""One rank's model, optimizer and batches, built from a prepared run directory."""

import logging
from collections.abc import Generator
from functools import partial

import numpy as np
import torch

from srcmtm.common.devices import choose_dtype
from srcmtm.common.trees import map_tree
from srcmtm.data.batch import Batch, Batcher, TokenCounts
from srcmtm.data.order import EpochOrder
from srcmtm.data.prefetch import prefetch_map
from srcmtm.data.shapes import DynamicShapes, FixedShapes
from srcmtm.data.store import TokenStore, format_drop_counts
from srcmtm.model.config import ModelMetadata
from srcmtm.model.folder import SavedModel, load_tokenizer, read_lexicon
from srcmtm.model.initialization import initialize_from_weights, initialize_weights
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.training.checkpoint import TrainingProgress, load_checkpoint
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.finetuning import extend_embedding
from srcmtm.training.memory import count_micro_batches, estimate_token_bytes
from srcmtm.training.objectives import MethodSetup, Objective, create_method
from srcmtm.training.objectives.trainable import PREFIX
from srcmtm.training.preparation import load_initial_model
from srcmtm.training.run_directory import RunDirectory
from srcmtm.training.settings import Settings
from srcmtm.training.updater import Updater

_log = logging.getLogger("srcmtm")


class TrainState:
    def __init__(
        self, settings: Settings, objective: Objective, run: RunDirectory, group: ProcessGroup
    ) -> None:
        config, training, self.run, self.group = settings.model, settings.training, run, group
        self.dtype = choose_dtype(training.precision, group.device)
        if config.rms_norm and self.dtype == torch.float16 and training.precision == "auto":
            self.dtype = torch.float32  # T5's residual stream overflows.
        self.store, tokenizer = TokenStore(run.cache), load_tokenizer(run.tokenizer)
        source, target = self.store.source, self.store.target
        source_lengths, target_lengths = source.get_lengths(), target.get_lengths()
        trained_length = int(np.quantile(source_lengths, 0.999, method="higher"))
        longest_target, term_marks = int(target_lengths.max()), settings.data.term_marks
        setup = MethodSetup(tokenizer, config.max_length, source_lengths, target_lengths)

        self.model = TorchTransformer(config, tokenizer.size, training.dropout)
        initialize_weights(self.model, training.seed)
        if initial := load_initial_model(settings):
            initial = extend_embedding(initial, tokenizer) if tokenizer.is_pretrained else initial
            initialize_from_weights(self.model, initial.config, initial.weights)
            trained_length = max(trained_length, initial.metadata.trained_length)
            longest_target = max(longest_target, initial.metadata.longest_target)
            term_marks |= initial.metadata.term_marks
            setup = setup._replace(initial_metadata=initial.metadata)
        _create_objective_modules(objective, self.model, training.seed)
        self.setup, self.method = setup, create_method(objective, setup)
        self.updater = Updater(self.model, self.method, settings, group, self.dtype)
        optimizer, self.progress = self.updater.optimizer, TrainingProgress()
        if run.checkpoint.exists():
            tensors, self.progress = load_checkpoint(run.checkpoint, optimizer.get_state())
            optimizer.load_state(tensors)
        metadata = ModelMetadata(
            source_language=settings.data.src_lang,
            target_language=settings.data.tgt_lang,
            trained_length=trained_length,
            longest_target=longest_target,
            term_marks=term_marks,
            **self.method.get_metadata(),
        )
        views = self.updater.weights.get_views(self.updater.weights.master)
        weights = {name: view for name, view in views.items() if not name.startswith(PREFIX)}
        lexicon = read_lexicon(run.lexicon, tokenizer) if run.lexicon.exists() else None
        self.live_model = SavedModel(config, metadata, tokenizer, weights, lexicon)

        self.order = EpochOrder(target_lengths, training.batch_tokens, training.seed)
        self.max_updates = training.get_max_updates(self.order.updates_per_epoch)
        tokens_per_rank = target.token_count / self.order.updates_per_epoch / group.world_size
        min_count = count_micro_batches(
            tokens_per_rank * self.method.memory_factor,
            estimate_token_bytes(config, self.dtype, source.token_count / target.token_count),
            group.device,
        )
        shapes = FixedShapes() if self.updater.uses_cuda_graph else DynamicShapes()
        count = max(training.micro_batches, *group.all_gather(min_count))
        self.batcher = Batcher(
            source, target, self.method, shapes, training.seed, count, group.rank, group.world_size
        )

    def iter_batches(self) -> Generator[tuple[Batch, TokenCounts]]:
        """Yields the batches of the remaining updates."""
        updates = range(self.progress.update, self.max_updates)
        if self.group.device.type == "cuda":
            return prefetch_map(self._build_batch, updates)
        # On a CPU, a prefetch thread would compete with the compute threads.
        return (self._build_batch(update) for update in updates)

    def log_summary(self) -> None:
        dropped, update = format_drop_counts(self.store.dropped), self.progress.update
        _log.info(
            f"{self.store.target.sentence_count:,} pairs"
            + (f" (dropped: {dropped})" if dropped else "")
            + f", {self.live_model.tokenizer.piece_count:,} pieces, "
            f"{self.updater.weights.master.numel() / 1e6:.1f}M parameters"
        )
        _log.info(
            f"training in {str(self.dtype).removeprefix('torch.')} on {self.group.world_size} × "
            f"{self.group.device.type}; micro-batches an update: {self.batcher.micro_batch_count}"
            + (f"; resuming after update {update}" if update else "")
        )

    def _build_batch(self, update: int) -> tuple[Batch, TokenCounts]:
        build = partial(self.batcher.build_batch, update, self.order.get_indices(update))
        if isinstance(shapes := self.batcher.shapes, FixedShapes) and self.group.is_distributed:
            batch, counts = shapes.build_on_all_ranks(build, self.group.all_gather_for_prefetch)
        else:
            batch, counts = build()
        # A CUDA graph copies the batch into its own pinned buffer.
        if self.group.device.type == "cuda" and not self.updater.uses_cuda_graph:
            with torch.cuda.device(self.group.device):  # A new thread starts on GPU 0.
                batch = map_tree(torch.Tensor.pin_memory, batch, torch.Tensor)
        return batch, counts


def _create_objective_modules(objective: Objective, model: TorchTransformer, seed: int) -> None:
    previous_names = {*vars(objective)}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        objective.create_modules(model)
    objective.created_attributes |= vars(objective).keys() - previous_names
