// Per-source shortlists: the likely translations of the source's tokens, plus the common tokens.
#pragma once

#include <vector>

#include "tensor.h"

namespace srcmtm {

struct Shortlists {
  std::vector<int32_t> token_ids, offsets{0};
};

// `translations` has one row per vocabulary token. Each shortlist is sorted by token id.
inline Shortlists build_shortlists(const Tensor& translations, const Tensor& common_tokens,
                                   const Tensor& tokens, const Tensor& source_offsets) {
  const auto is_valid_token = [&](int32_t token) {
    return 0 <= token && token < translations.rows;
  };
  std::vector<uint64_t> common_set((translations.rows + 63) / 64), source_set;
  const auto add_tokens = [&](std::vector<uint64_t>& bitset, const int32_t* token_ids,
                              int64_t count) {
    for (const int32_t* token = token_ids; token < token_ids + count; ++token) {
      require(is_valid_token(*token), "a row index is out of range");
      bitset[*token / 64] |= uint64_t(1) << *token % 64;
    }
  };
  add_tokens(common_set, common_tokens.get_ints(), common_tokens.columns);
  Shortlists shortlists;
  for (int64_t source = 0; source + 1 < source_offsets.columns; ++source) {
    source_set = common_set;
    for (int32_t index = source_offsets.get_ints()[source];
         index < source_offsets.get_ints()[source + 1]; ++index) {
      require(is_valid_token(tokens.get_ints()[index]), "a row index is out of range");
      add_tokens(source_set, translations.get_row<int32_t>(tokens.get_ints()[index]),
                 translations.columns);
    }
    for (size_t block = 0; block < source_set.size(); ++block)
      for (uint64_t bits = source_set[block]; bits; bits &= bits - 1)
        shortlists.token_ids.push_back(64 * block + __builtin_ctzll(bits));
    shortlists.offsets.push_back(shortlists.token_ids.size());
  }
  return shortlists;
}

}  // namespace srcmtm
