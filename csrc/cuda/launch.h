#pragma once

#include "remask_params.h"

namespace srcmtm {

// Enqueues the kernels on `stream` and returns without synchronizing.
void launch_remask(const RemaskParams& params, int candidate_count, int device, uintptr_t stream);

}  // namespace srcmtm
