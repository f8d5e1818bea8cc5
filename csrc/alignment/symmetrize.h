// Symmetrization: combines the links of the two directions.
#pragma once

#include "position_matrix.h"

namespace srcmtm::alignment {

enum class Symmetrization {
  kForward,
  kReverse,
  kIntersection,
  kUnion,
  kGrowDiag,
  kGrowDiagFinal,
  kGrowDiagFinalAnd,
  kPosterior
};

// The matrices are [source][target], and positive at each link. kPosterior is not supported.
void symmetrize(const PositionMatrix& forward, const PositionMatrix& reverse,
                Symmetrization symmetrization, PositionMatrix& links);

}  // namespace srcmtm::alignment
