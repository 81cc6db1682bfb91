// DeepSeek-V4's attention: one shared KV head over a sliding window, and over compressed entries for all that
// came before.
#pragma once

#include <map>
#include <string>

#include "models/builder.h"

namespace sluice::models {

class CompressedAttention {
 public:
  explicit CompressedAttention(Builder& b);

  Value operator()(Value x, const std::string& prefix, int layer);

 private:
  enum class Kind {
    kSliding,
    kSparse,  // CSA: overlapping groups, of which an indexer chooses some
    kHeavy,   // HCA: long groups, which are all attended to
  };

  // Of the layers with a compressor or of the others, at a shifted position, and perhaps backwards.
  struct Angles {
    bool is_compressed = false;
    int position_offset = 0;
    bool is_inverse = false;

    auto operator<=>(const Angles&) const = default;
  };

  Kind kind_of(int layer) const;
  Value rotate(Value x, int head_dim, const Angles& angles);
  // Writes a compressor's entries to a new cache, and gives its number.
  int compress(Value x, const std::string& prefix, int dim, Kind kind, KvCache::Values values);
  Value choose_entries(Value x, Value query_latent, const std::string& prefix);
  Value project_output(Value x, const std::string& prefix, int hidden_size);

  Builder& b_;
  const Config& config_;
  int heads_;
  int head_dim_;
  std::map<Angles, Value> angles_;
};

}  // namespace sluice::models
