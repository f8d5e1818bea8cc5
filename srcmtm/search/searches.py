"""The search for each kind of model, by the `decoding` in its config.json."""

from srcmtm.model.folder import SavedModel
from srcmtm.search.beam_search import BeamSearch
from srcmtm.search.draft_review import DraftReviewSearch
from srcmtm.search.interface import OutputDetails, Search
from srcmtm.search.mask_predict import MaskPredictSearch
from srcmtm.search.options import SearchOptions
lazy from srcmtm.common.extensions import instantiate_subclass

SEARCHES: dict[str, type[MaskPredictSearch | BeamSearch | DraftReviewSearch]] = {
    "mask-predict": MaskPredictSearch,
    "beam-search": BeamSearch,
    "draft-review": DraftReviewSearch,
}


def create_search(options: SearchOptions, saved: SavedModel, details: OutputDetails) -> Search:
    """Only the caller's `options` can name a class. It gets the other options as keywords."""
    if ":" in options.search:
        keywords = options.get_overrides(*vars(options).keys() - {"search"})
        return instantiate_subclass(options.search, Search, **keywords)
    return SEARCHES[saved.metadata.decoding].from_options(options, saved, details)
