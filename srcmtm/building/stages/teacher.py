"""Trains the autoregressive teacher."""

from srcmtm.building.context import BuildContext
from srcmtm.building.directory import get_file_pair
from srcmtm.building.settings import TEACHER


def run_stage(context: BuildContext) -> None:
    """A raised limit does not change a finished teacher, if later stages depend on it."""
    model_path, is_final = context.directory.teacher / "model", TEACHER in context.record.finished
    if not context.request.build.student:
        is_final = context.group.run_on_rank_zero(context.directory.distilled.exists)
    if is_final and context.group.run_on_rank_zero(model_path.exists):
        return
    files, token_count = [get_file_pair(context.directory.data, "train")], context.corpus.tokens
    context.train_model(TEACHER, lambda: context.planner.plan_teacher(token_count), files, {})
    context.record.identity |= context.request.get_teacher_identity()
