// The grammars that currently constrain a reply. Several are matched in parallel while the model can still
// choose between reasoning, a tool call and structured output; the bitmask is their union.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/grammar/cache.h"

namespace sluice::chat {

// Any may be null.
struct ReplyGrammars {
  Grammar reasoning_opener;
  Grammar text_opener;    // after it, text is unconstrained
  Grammar hosted_opener;  // starts a call to a tool that this server runs
  Grammar calls;
  Grammar preamble;  // may precede the structured output, and is dropped
  Grammar format;
  bool needs_preamble = false;
};

class GrammarConstraint {
 public:
  explicit GrammarConstraint(ReplyGrammars grammars) : grammars_(std::move(grammars)) {}

  // `so_far` has already been generated and parsed. If no grammar accepts it, the constraint stays inactive.
  void begin_answer(std::string_view so_far, bool may_reason);
  void begin_call(std::string_view so_far);

  bool active() const { return !branches_.empty(); }
  // True if only a tool call is allowed, and none of it has been generated yet.
  bool awaits_call() const;
  // ORs the allowed tokens into `mask`. Returns true if a stop token is allowed too.
  bool fill_bitmask(std::span<uint32_t> mask);
  // How many of these next tokens some grammar allows. What follows a complete opener or call is not checked.
  size_t validate(std::span<const text::Token> tokens) const;
  // Drops a tool call grammar that has become too costly. Returns false if any other grammar is active.
  bool release_call();

  // The bytes that a token releases. They are buffered until it is known whether they go to the parser or are
  // structured output.
  struct Step {
    std::string to_parse;
    std::string formatted;
    bool ends_calls = false;
    bool ends_format = false;
  };
  // A token that every grammar rejects, which only happens in a replay, deactivates the constraint.
  Step accept(text::Token token, std::string_view bytes);
  Step finish();

 private:
  enum class Kind { kOpener, kCalls, kPreamble, kFormat };
  struct Branch {
    Kind kind;
    text::GrammarMatcher matcher;
    size_t start = 0;  // in `held_`
  };

  void add(Kind kind, const Grammar& grammar, std::string_view so_far);
  Step resolve_branches();

  ReplyGrammars grammars_;
  std::vector<Branch> branches_;
  std::string held_;
  bool at_start_ = false;
};

}  // namespace sluice::chat
