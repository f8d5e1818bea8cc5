// Partitions a program's rows and memory among threads.
#include "program.h"

#include "parallel.h"

namespace srcmtm {
namespace {

constexpr int64_t kMaxChunkRows = 128;  // A thread's activations stay in its L2 cache.
constexpr int64_t kMinChunkRows = 48;
// The minimum rows per thread that amortize reading all weights, from cache or from memory.
constexpr int64_t kCacheBytes = 8 << 20, kMinRowsCached = 4, kMinRowsUncached = 20;

int get_thread_index() {
#if defined(_OPENMP)
  return omp_get_thread_num();
#else
  return 0;
#endif
}

int get_team_size() {
#if defined(_OPENMP)
  return omp_get_num_threads();
#else
  return 1;
#endif
}

// An odd number of cache lines, so that the rows of a column map to different cache sets.
int64_t get_row_stride(const Buffer& buffer) {
  return buffer.is_contiguous ? buffer.columns : round_up(buffer.columns, 32) + 16;
}

// Uninitialized, since most of a candidate's capacity is never accessed.
float* get_thread_arena(size_t float_count) {
  thread_local std::unique_ptr<Floats[]> arena;
  thread_local size_t size = 0;
  if (size < float_count) {
    arena.reset(), size = 0;
    arena.reset(new Floats[float_count / kLanes]), size = float_count;
  }
  return reinterpret_cast<float*>(arena.get());
}

}  // namespace

Tensor ThreadContext::operator[](Operand operand) const {
  if (operand.buffer < 0) return {};
  Tensor tensor = tensors[operand.buffer];
  if (!tensor.is_defined) return tensor;
  tensor.data = tensor.get_row<float>(0) + operand.first_column;
  if (operand.columns) tensor.columns = operand.columns;
  return tensor;
}

Range ThreadContext::get_allocated_rows(RowKind row_kind) const {
  if (row_kind == RowKind::kCandidates) return candidate_range;
  const bool is_last = candidate_range.end == tensors[1].rows;
  return {candidates.offsets[candidate_range.begin],
          is_last ? tensors[0].rows : candidates.offsets[candidate_range.end]};
}

Range ThreadContext::get_rows(Operand operand) const {
  if (operand.layout < 0) return get_allocated_rows(buffers[operand.buffer].row_kind);
  const AttentionBounds first = get_bounds(operand.layout)[candidate_range.begin],
                        last = get_bounds(operand.layout)[candidate_range.end - 1];
  return operand.uses_key_rows ? Range{first.key_begin, last.key_end}
                               : Range{first.query_begin, last.query_end};
}

Range ThreadContext::get_thread_slice(Range range) const {
  return {range.begin + range.size() * thread_index / team_size,
          range.begin + range.size() * (thread_index + 1) / team_size};
}

int32_t ThreadContext::check_index(int32_t index, int64_t size) const {
  if (0 <= index && index < size) return index;
  *has_invalid_index = true;
  return size - 1;
}

bool ThreadContext::has_active_candidate() const {
  for (int64_t c = candidate_range.begin; c < candidate_range.end; ++c)
    if (candidates.count_active_rows(c)) return true;
  return false;
}

void ThreadContext::synchronize_team() const {
  if (team_size == 1) return;
#pragma omp barrier
}

Program::Program(int input_count, int64_t width)
    : width_(width), buffers_(input_count, {RowKind::kExternal, 0, false, false, false, {}}) {}

int Program::add_constant(Tensor tensor) {
  buffers_.push_back(
      {RowKind::kExternal, 0, false, false, false, tensor.check_dtype(DType::kFloat32)});
  return buffers_.size() - 1;
}

int Program::add_buffer(RowKind row_kind, int64_t columns, bool is_output, bool is_int32,
                        bool is_contiguous) {
  buffers_.push_back({row_kind, columns, is_output, is_int32, is_contiguous, {}});
  return buffers_.size() - 1;
}

void Program::register_weights(const void* weights, int64_t bytes) {
  if (std::count(weights_.begin(), weights_.end(), weights)) return;
  weights_.push_back(weights);
  weight_bytes_ += bytes;
}

// A temporary stores only this chunk's rows, but is addressed by batch row index.
void Program::allocate_temporaries(ThreadContext& context) const {
  const auto count_floats = [&](const Buffer& buffer) -> int64_t {
    if (buffer.is_output || buffer.row_kind == RowKind::kExternal) return 0;
    return round_up(context.get_allocated_rows(buffer.row_kind).size() * get_row_stride(buffer) + 1,
                    16);
  };
  size_t float_count = 0;
  for (const Buffer& buffer : buffers_) float_count += count_floats(buffer);
  float* next = get_thread_arena(float_count);
  for (size_t n = 0; n < buffers_.size(); ++n) {
    const Buffer& buffer = buffers_[n];
    if (!count_floats(buffer)) continue;
    const Range rows = context.get_allocated_rows(buffer.row_kind);
    const int64_t stride = get_row_stride(buffer);
    const DType dtype = buffer.is_int32 ? DType::kInt32 : DType::kFloat32;
    context.tensors[n] = {
        next - rows.begin * stride, rows.end, buffer.columns, stride, dtype, true};
    next += count_floats(buffer);
  }
}

void Program::run_steps(const ThreadContext& context, size_t first, size_t end) const {
  for (const Step* step = steps_.data() + first; step < steps_.data() + end; ++step) {
    if (step->rows.layout >= 0 && context.get_rows(step->rows).size() == 0) continue;
    if (step->reads_other_rows && !context.splits_weights) context.synchronize_team();
    step->run(context);
    if (step->reads_other_rows || context.splits_weights) context.synchronize_team();
  }
}

void Program::run_all_steps(const ThreadContext& context) const {
  run_steps(context, 0, std::min(loop_begin_, steps_.size()));
  while (loop_begin_ < steps_.size() && context.has_active_candidate())
    run_steps(context, loop_begin_, steps_.size());
}

void Program::run(std::vector<Tensor> tensors, int thread_count) const {
  for (size_t n = 0; n < buffers_.size(); ++n)
    if (buffers_[n].constant.is_defined) tensors[n] = buffers_[n].constant;
  ArgumentReader reader;
  reader.tensors.assign(tensors.begin(), tensors.begin() + sizeof(Candidates) / sizeof(int32_t*));
  const Candidates candidates = Candidates::read(reader);
  const int64_t candidate_count = tensors[1].rows;
  if (candidate_count == 0) return;
  // For each source: its first candidate, and the count of active rows before it.
  std::vector<int64_t> source_starts, row_offsets;
  int64_t row_count = 0;
  for (int64_t c = 0; c < candidate_count; row_count += candidates.count_active_rows(c++))
    if (c == 0 || candidates.sources[c] != candidates.sources[c - 1])
      source_starts.push_back(c), row_offsets.push_back(row_count);
  source_starts.push_back(candidate_count);

  std::atomic<bool> has_invalid_index = false, is_out_of_memory = false;
  const ThreadContext batch_context{
      buffers_, std::move(tensors), candidates, {0, candidate_count}, 0, 1, false,
      nullptr,  &has_invalid_index};
  if (row_offsets.size() == 1 || row_count <= kMaxChunkRows) {
    thread_local std::vector<float> team_scratch;
    const int weight_threads = std::clamp<int>(width_ / 64, 1, thread_count);
    const int64_t min_thread_rows =
        weight_bytes_ <= kCacheBytes ? kMinRowsCached : kMinRowsUncached;
    const int row_threads = std::clamp<int>(row_count / min_thread_rows, 1, thread_count);
    ThreadContext team_context = batch_context;
    team_context.team_scratch = &team_scratch;
    team_context.splits_weights = weight_bytes_ > kCacheBytes && row_threads < weight_threads;
    allocate_temporaries(team_context);
#pragma omp parallel num_threads(team_context.splits_weights ? weight_threads : row_threads)
    {
      ThreadContext context = team_context;
      context.thread_index = get_thread_index(), context.team_size = get_team_size();
      run_all_steps(context);
    }
  } else {
    const int64_t chunk_count =
        std::min(round_up((row_count + kMaxChunkRows - 1) / kMaxChunkRows, thread_count),
                 row_count / kMinChunkRows);
    const auto get_chunk_begin = [&](int64_t chunk) {
      const auto position =
          std::lower_bound(row_offsets.begin(), row_offsets.end(), row_count * chunk / chunk_count);
      return chunk == chunk_count ? candidate_count : source_starts[position - row_offsets.begin()];
    };
#pragma omp parallel for schedule(dynamic) num_threads(thread_count)
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      ThreadContext context = batch_context;
      context.candidate_range = {get_chunk_begin(chunk), get_chunk_begin(chunk + 1)};
      if (context.candidate_range.size() == 0) continue;
      try {
        allocate_temporaries(context);
        run_all_steps(context);
      } catch (const std::bad_alloc&) {
        is_out_of_memory = true;
      }
    }
  }
  if (is_out_of_memory) throw std::bad_alloc();
  require(!has_invalid_index, "a row index is out of range");
}

}  // namespace srcmtm
