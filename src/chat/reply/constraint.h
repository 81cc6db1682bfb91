// The grammars that a reply is held to just now. Several run side by side while the model may still choose
// among them: to reason, to call a tool, or to answer in a given format.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/grammar/library.h"

namespace sluice::chat {

// Any may be null.
struct ReplyGrammars {
  Grammar reasoning_opener;
  Grammar text_opener;    // leads to free text
  Grammar hosted_opener;  // of a call to a tool that this server runs
  Grammar calls;
  Grammar lead_in;  // may come before the format, and is not shown
  Grammar format;
  bool needs_lead_in = false;
};

class Constraint {
 public:
  explicit Constraint(ReplyGrammars grammars) : grammars_(std::move(grammars)) {}

  // `so_far` has been generated and parsed already. Each leaves the constraint inactive if it does not fit.
  void begin_answer(std::string_view so_far, bool may_reason);
  void begin_call(std::string_view so_far);

  bool active() const { return !branches_.empty(); }
  // Whether nothing has been generated under it, and it allows only calls.
  bool awaits_call() const;
  // Sets the bits of the allowed tokens, and says whether the reply may end instead.
  bool allow(std::span<uint32_t> mask);
  // Gives up a call's grammar that has become too costly; false if more than a call is at stake.
  bool release_call();

  // Bytes are held until it is known what they are.
  struct Step {
    std::string to_parse;
    std::string formatted;
    bool ends_calls = false;
    bool ends_format = false;
  };
  // A token that no grammar allows, which only a replay can give, ends the constraint.
  Step accept(text::Token token, std::string_view bytes);
  Step finish();

 private:
  enum class Kind { kOpener, kCalls, kLeadIn, kFormat };
  struct Branch {
    Kind kind;
    text::Matcher matcher;
    size_t start = 0;  // in `held_`
  };

  void add(Kind kind, const Grammar& grammar, std::string_view so_far);
  Step settle();

  ReplyGrammars grammars_;
  std::vector<Branch> branches_;
  std::string held_;
  bool untouched_ = false;
};

}  // namespace sluice::chat
