import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.edit import CollapseParams, collapse_slots, edit_drafts
from tests.support.search_state import (
    BLANK,
    EDIT_PARAMS,
    END,
    MASK,
    build_draft_state,
    build_review_predictions,
)

KERNELS = ["cpu", pytest.param("gpu", marks=pytest.mark.kernels)]


@pytest.fixture(params=["reference", *KERNELS])
def device(request, no_fallback, gpu_device):
    with force_backend(request.param):
        yield gpu_device if request.param == "gpu" else "cpu"


def read_drafts(candidates, drafts):
    """Each draft's tokens, constraint flags, first active row and reviews left."""
    tokens, constrained = candidates.tokens.tolist(), drafts.constrained.tolist()
    inputs = (array.tolist() for array in (*candidates[1:4], drafts.reviews_left))
    return [
        (
            tokens[offset + 1 : offset + end + 1],
            constrained[offset + 1 : offset + end + 1],
            start if start < end else None,
            reviews_left,
        )
        for offset, start, end, reviews_left in zip(*inputs, strict=True)
    ]


def run_collapse(batch, device, reviews=2):
    buffers = [[*(slot for slot, _ in slots), 0, 0, 0] for slots in batch]
    counts, no_constraints = list(map(len, batch)), [()] * len(batch)
    inputs = build_draft_state(buffers, no_constraints, [0] * len(batch), counts, reviews, device)
    predictions = build_review_predictions(
        [[(best, 0, 0, 0) for _, best in slots] for slots in batch], device
    )
    collapse_slots(*inputs, predictions, CollapseParams(MASK, BLANK, END, can_extend=True))
    return read_drafts(*inputs)


def test_collapse_drops_repeats_and_blanks_but_keeps_constraints(device):
    free = [(MASK, token_id) for token_id in (BLANK, 1, 1, BLANK, 1, 2, 2)]
    constrained = [(MASK, 5), (5, 1), (5, 1), (MASK, 5), (MASK, 6)]
    assert run_collapse([free, constrained, [(MASK, BLANK)]], device) == [
        ([1, 1, 2, END], [0, 0, 0, 0], 0, 2),
        ([5, 5, 6, END], [1, 1, 0, 0], 0, 2),
        ([END], [0], 0, 2),
        ([], [], None, 0),
    ]


def test_a_draft_that_fills_its_slots_may_be_reviewed_to_its_end(device):
    (_, _, _, reviews_left), _ = run_collapse([[(MASK, 1), (MASK, 2)]], device)
    assert reviews_left == 4


def run_edit(
    draft,
    rejections,
    device,
    constrained=(),
    max_length=12,
    reviews=2,
    params=EDIT_PARAMS,
    low_keep_logits=(),
):
    """`rejections` maps a token's index to the reviewer's token and its log-probability."""
    token_reviews = [
        (*rejections.get(index, (token_id, -0.1)), -9 if index in rejections else -0.1, 1)
        for index, token_id in enumerate([*draft, END])
    ]
    token_reviews = [
        (*row[:3], -1 if n - 1 in low_keep_logits else 1) for n, row in enumerate(token_reviews)
    ]
    tokens = [END, *draft, *[END] * (max_length + 1 - len(draft))]
    inputs = build_draft_state(
        [tokens], [[n + 1 for n in constrained]], [0], [len(draft) + 1], reviews, device
    )
    edit_drafts(*inputs, build_review_predictions([token_reviews], device), params)
    tokens, _, first_active, _ = read_drafts(*inputs)[0]
    return tokens[:-1], first_active


@pytest.mark.parametrize(
    ("rejections", "options", "expected", "first_active"),
    [
        ({}, {}, [1, 2, 3, 4, 5, 6], None),
        ({1: (9, -3)}, {}, [1, 9, 2, 3, 4, 5, 6], 2),
        ({1: (9, -8)}, {}, [1, 2, 3, 4, 5, 6], None),
        ({1: (9, -1)}, {"low_keep_logits": [1]}, [1, 9, 3, 4, 5, 6], 2),
        ({1: (5, -1)}, {}, [1, 5, 6], 2),
        ({1: (6, -1)}, {}, [1, 6, 2, 3, 4, 5, 6], 2),
        ({1: (END, -1)}, {}, [1], None),
        ({0: (END, -1)}, {}, [1, 2, 3, 4, 5, 6], None),
        ({6: (9, -1)}, {}, [1, 2, 3, 4, 5, 6, 9], 7),
        ({0: (9, -1), 1: (8, -1), 3: (7, -1), 5: (7, -2)}, {}, [9, 1, 2, 3, 7, 4, 5, 6], 1),
        ({1: (9, -1)}, {"constrained": [1]}, [1, 2, 3, 4, 5, 6], None),
        ({1: (END, -1)}, {"constrained": [4]}, [1, 2, 3, 4, 5, 6], None),
        ({1: (4, -1)}, {"constrained": [2]}, [1, 4, 2, 3, 4, 5, 6], 2),
        ({1: (9, -1), 6: (8, -1)}, {"max_length": 6}, [1, 9, 3, 4, 5, 6], 2),
        ({6: (9, -1)}, {"reviews": 1}, [1, 2, 3, 4, 5, 6, 9], None),
        (
            {6: (9, -1)},
            {"reviews": 1, "params": EDIT_PARAMS._replace(can_extend=True)},
            [1, 2, 3, 4, 5, 6, 9],
            7,
        ),
    ],
)
def test_rejections_cause_the_expected_edits(device, rejections, options, expected, first_active):
    assert run_edit([1, 2, 3, 4, 5, 6], rejections, device, **options) == (expected, first_active)


token_id = st.sampled_from([1, 2, 3, 4])
review = st.tuples(
    token_id | st.just(END), *(st.sampled_from(values) for values in ([-1, -2], [-1, -9], [-1, 1]))
)
# A token is (id, is constrained, review). A draft is (tokens, unused capacity, start).
tokens = st.tuples(token_id, st.sampled_from([False] * 5 + [True]), review)
drafts = st.tuples(st.lists(tokens, min_size=1, max_size=9), st.integers(0, 2), st.integers(0, 2))


@pytest.mark.parametrize("backend", KERNELS)
@settings(max_examples=40)
@given(batch=st.lists(drafts, min_size=1, max_size=3), can_extend=st.booleans())
@example(
    batch=[([(n % 4 + 1, False, (n % 3 + 1, -1, -9, 1)) for n in range(70)], 2, 0)], can_extend=True
)
def test_edit_drafts_matches_reference(gpu_device, no_fallback, backend, batch, can_extend):
    def run_backend(name, device):
        buffers = [
            [END, *(entry[0] for entry in draft[:-1]), *[END] * (1 + slack)]
            for draft, slack, _ in batch
        ]
        constrained = [[n for n, token in enumerate(draft, 1) if token[1]] for draft, *_ in batch]
        starts, ends = [start for *_, start in batch], [len(draft) for draft, *_ in batch]
        inputs = build_draft_state(buffers, constrained, starts, ends, 2, device)
        predictions = build_review_predictions(
            [[entry[2] for entry in draft[start:]] for draft, _, start in batch], device
        )
        with force_backend(name):
            edit_drafts(*inputs, predictions, EDIT_PARAMS._replace(can_extend=can_extend))
        return read_drafts(*inputs), inputs[1].reviews_done.tolist()

    assert run_backend(backend, gpu_device if backend == "gpu" else "cpu") == run_backend(
        "reference", "cpu"
    )


slots = st.lists(
    st.tuples(st.sampled_from([MASK] * 3 + [1]), st.sampled_from([BLANK, 1, 2])), min_size=1
)


@pytest.mark.parametrize("backend", KERNELS)
@settings(max_examples=20)
@given(batch=st.lists(slots, min_size=1, max_size=3), reviews=st.integers(0, 1))
@example(batch=[[(MASK, n // 2 % 3) for n in range(150)]], reviews=1)
def test_collapse_slots_matches_reference(gpu_device, no_fallback, backend, batch, reviews):
    with force_backend(backend):
        actual = run_collapse(batch, gpu_device if backend == "gpu" else "cpu", reviews)
    with force_backend("reference"):
        assert actual == run_collapse(batch, "cpu", reviews)
