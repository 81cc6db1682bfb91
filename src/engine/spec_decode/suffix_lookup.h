// Drafts without a model: what followed a sequence's last tokens before, in itself or in an earlier reply.
#pragma once

#include <deque>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/kv_cache/digest.h"
#include "engine/options.h"
#include "engine/request.h"
#include "engine/spec_decode/suffix_index.h"

namespace sluice::engine {

struct LookupDraft {
  std::vector<Token> tokens;  // may be empty
  int match_length = 0;
  bool is_ambiguous = false;
  bool is_from_corpus = false;
};

// The corpus holds finished replies. One is only ever drafted from by requests with its own cache salt: the
// speed of a reply would otherwise tell a client what others were told.
class SuffixLookup {
 public:
  explicit SuffixLookup(const LookupOptions& options) : options_(options) {}

  // `tokens` is the request's prompt and its reply so far.
  LookupDraft propose(RequestId id, std::string_view salt, std::span<const Token> tokens, int max_tokens);
  void forget(RequestId id) { requests_.erase(id); }
  void forget_all() { requests_.clear(); }

  void add_reply(std::string_view salt, std::span<const Token> tokens, int prompt_length);
  void clear_corpus() { corpus_.clear(); }
  size_t corpus_tokens() const;

 private:
  struct OpenRequest {
    Digest salt;
    SuffixIndex index;
  };
  // The corpus is a few of these, and forgets the oldest whole.
  struct Segment {
    struct Reply {
      int start;
      Digest salt;
    };
    SuffixIndex index;
    std::vector<Token> tokens;
    std::vector<Reply> replies;
  };

  const OpenRequest& indexed(RequestId id, std::string_view salt, std::span<const Token> tokens);

  const LookupOptions options_;
  std::unordered_map<RequestId, OpenRequest> requests_;
  std::deque<Segment> corpus_;  // the newest first
};

}  // namespace sluice::engine
