import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.select_rows import SelectParams, select_rows
from tests.support.search_state import MASK, build_candidates, to_int32

# A candidate's tokens, and the start and end of its active rows.
buffers = st.lists(st.sampled_from([1, 2, 3, MASK]), min_size=1, max_size=6).flatmap(
    lambda buffer: st.tuples(
        st.just(buffer), st.integers(0, len(buffer)), st.integers(0, len(buffer))
    )
)


@pytest.fixture(params=["reference", "cpu", pytest.param("gpu", marks=pytest.mark.kernels)])
def device(request, no_fallback, gpu_device):
    with force_backend(request.param):
        yield gpu_device if request.param == "gpu" else "cpu"


@pytest.mark.parametrize("form", ["masked", "cached", "scattered"])
@settings(max_examples=10)
@given(batch=st.lists(buffers, min_size=1, max_size=4), is_padded=st.booleans())
@example(batch=[([MASK, 1] * 70, 3, 139), ([2], 0, 1)], is_padded=True)
def test_each_row_attends_to_its_candidate_and_source(device, form, batch, is_padded):
    candidates = build_candidates(*zip(*batch, strict=True), device)
    tokens, offsets = candidates.tokens.tolist(), candidates.offsets.tolist()
    if form == "masked":
        counts = [buffer[start:end].count(MASK) for buffer, start, end in batch]
        candidates = candidates._replace(masked_counts=to_int32([*counts, 0], device))
    if form == "scattered":  # Each row follows the row two before it.
        candidates = candidates._replace(
            parent_rows=to_int32([max(n - 2, 0) for n in range(len(tokens))], device)
        )
    causal, padding_row = form != "masked", len(tokens) - 1
    params = SelectParams(causal, causal, False, MASK, padding_row if is_padded else -1)
    rows = select_rows(candidates, params, 3 * len(batch))

    expected = [
        (candidate, position)
        for candidate, (_, start, end) in enumerate(batch)
        for position in range(start, end)
    ]
    buffer_rows = [offsets[candidate] + position for candidate, position in expected]
    padding = is_padded * (len(tokens) - len(expected))
    assert rows.buffer_rows.tolist() == buffer_rows + [padding_row] * padding
    assert rows.tokens.tolist() == [tokens[row] for row in buffer_rows] + [0] * padding
    assert rows.next_tokens.tolist()[: len(expected)] == [
        tokens[min(r + 1, padding_row)] for r in buffer_rows
    ]
    assert rows.positions.tolist() == [position for _, position in expected] + [0] * padding
    key_begin = 0
    for candidate, (_, start, end) in enumerate(batch):
        begin, query_end, *keys, flag = rows.layout.sentences[candidate].tolist()
        assert expected[begin:query_end] == [
            (candidate, position) for position in range(start, end)
        ]
        if start >= end:
            continue
        first_key = offsets[candidate] if form == "cached" else key_begin
        assert (keys, flag) == ([first_key, first_key + end], causal * (start + 1))
        assert rows.source_layout.sentences[candidate].tolist() == [
            begin,
            query_end,
            candidate // 2 * 3,
            candidate // 2 * 3 + 3,
            0,
        ]
        if form == "scattered":
            last = offsets[candidate] + end - 1
            assert (
                rows.cache_rows[first_key : first_key + end].tolist()
                == [max(last - 2 * n, 0) for n in range(end)][::-1]
            )
        key_begin += end
    if form == "masked":
        masked = [n for n, row in enumerate(buffer_rows) if tokens[row] == MASK]
        assert rows.masked_rows.tolist()[: len(masked)] == masked
        assert rows.masked_buffer_rows.tolist()[: len(masked)] == [buffer_rows[n] for n in masked]
        assert rows.masked_source_layout.sentences[:-1, :2].diff().flatten().tolist() == counts


@pytest.mark.kernels
@pytest.mark.parametrize("causal", [False, True])
def test_gpu_tiles_and_spans_match_reference(gpu_device, no_fallback, causal):
    batch, selections = [([MASK, 1] * 70, 3, 139), ([2, 2], 2, 2), ([2, MASK], 0, 2)], []
    for backend in ("gpu", "reference"):
        candidates = build_candidates(*zip(*batch, strict=True), gpu_device)
        candidates = candidates._replace(masked_counts=to_int32([68, 0, 1, 0], gpu_device))
        with force_backend(backend):
            layouts = select_rows(candidates, SelectParams(causal, causal, False, MASK), 9)[-3:]
        selections.append([array.tolist() for layout in layouts for array in layout[:3]])
    assert selections[0] == selections[1]


@pytest.mark.parametrize("backend", ["reference", pytest.param("gpu", marks=pytest.mark.kernels)])
@pytest.mark.parametrize("padding_row", [-1, 0])
def test_only_active_single_rows_have_tiles(gpu_device, no_fallback, backend, padding_row):
    candidates = build_candidates([[1, 2]] * 4, [0, 1, 2, 0], [0, 2, 2, 1], gpu_device)
    with force_backend(backend):
        rows = select_rows(candidates, SelectParams(True, True, True, -1, padding_row), 9, 3)
    padding = [[0] * 4] * (padding_row == 0)
    assert rows.layout.tiles.tolist() == [[0, 1, 2, 4], [1, 2, 6, 7], *padding]
    assert rows.source_layout.tiles.tolist() == [[0, 1, 0, 3], [1, 2, 3, 6], *padding]
