// The ops that update search state. `candidate_range` must contain all candidates of its sources.
// Python passes the full batch, and a program passes each thread's chunk.
#pragma once

#include <map>
#include <string>

#include "candidates.h"

namespace srcmtm {

using SearchOp = void (*)(ArgumentReader&, Range candidate_range);

void select_rows(ArgumentReader& reader, Range candidate_range);
void remask(ArgumentReader& reader, Range candidate_range);
void collapse_slots(ArgumentReader& reader, Range candidate_range);
void edit_drafts(ArgumentReader& reader, Range candidate_range);
void beam_step(ArgumentReader& reader, Range candidate_range);

inline const std::map<std::string, SearchOp> kSearchOps{{"select_rows", select_rows},
                                                        {"remask", remask},
                                                        {"collapse_slots", collapse_slots},
                                                        {"edit_drafts", edit_drafts},
                                                        {"beam_step", beam_step}};

}  // namespace srcmtm
