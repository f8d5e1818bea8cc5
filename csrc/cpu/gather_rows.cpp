// The gradient of gather_rows: destination[indices[r]] += rows[r].
#include "ops.h"
#include "parallel.h"

namespace srcmtm {

void scatter_add_rows(Tensor destination, Tensor indices, Tensor rows) {
  const int32_t* targets = indices.get_ints();
  require(destination.columns == rows.columns && indices.columns == rows.rows,
          "expected one index per row, and rows as wide as the destination");
  require(std::all_of(targets, targets + rows.rows,
                      [&](int32_t target) { return 0 <= target && target < destination.rows; }),
          "a row index is out of range (outside the destination)");
  // Shards write disjoint destination rows: no atomics, and a fixed summation order.
  constexpr int kShardCount = 8;
  dispatch_element_type(rows, {}, [&](auto row_element) {
    dispatch_element_type(destination, {}, [&](auto table_element) {
      parallel_for(kShardCount, rows.rows * rows.columns, [=](int64_t shard) {
        for (int64_t r = 0; r < rows.rows; ++r) {
          if (targets[r] % kShardCount != shard) continue;
          const auto* source_row = rows.get_row<decltype(row_element)>(r);
          auto* destination_row = destination.get_row<decltype(table_element)>(targets[r]);
          for (int64_t c = 0; c < rows.columns; c += kLanes)
            store(destination_row + c, load(destination_row + c) + load(source_row + c));
        }
      });
    });
  });
}

}  // namespace srcmtm
