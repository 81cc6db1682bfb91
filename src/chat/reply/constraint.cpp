#include "chat/reply/constraint.h"

#include <algorithm>
#include <utility>

namespace sluice::chat {

void GrammarConstraint::add(Kind kind, const Grammar& grammar, std::string_view so_far) {
  if (!grammar) return;
  text::GrammarMatcher matcher = *grammar;
  if (so_far.empty() || matcher.accept(so_far)) branches_.push_back({kind, std::move(matcher), held_.size()});
}

void GrammarConstraint::begin_answer(std::string_view so_far, bool may_reason) {
  if (may_reason) add(Kind::kOpener, grammars_.reasoning_opener, so_far);
  add(Kind::kOpener, grammars_.text_opener, so_far);
  add(Kind::kOpener, grammars_.hosted_opener, so_far);
  add(Kind::kCalls, grammars_.calls, so_far);
  add(Kind::kPreamble, grammars_.preamble, so_far);
  if (!grammars_.needs_preamble) add(Kind::kFormat, grammars_.format, so_far);
  at_start_ = true;
}

void GrammarConstraint::begin_call(std::string_view so_far) {
  add(Kind::kCalls, grammars_.calls, so_far);
  at_start_ = false;
}

bool GrammarConstraint::awaits_call() const {
  return at_start_ && branches_.size() == 1 && branches_[0].kind == Kind::kCalls;
}

bool GrammarConstraint::fill_bitmask(std::span<uint32_t> mask) {
  bool may_end = false;
  for (Branch& branch : branches_) {
    branch.matcher.fill_bitmask(mask);
    may_end |= branch.matcher.is_accepting();
  }
  return may_end;
}

size_t GrammarConstraint::validate(std::span<const text::Token> tokens) const {
  size_t most = active() ? 0 : tokens.size();
  for (const Branch& branch : branches_) {
    text::GrammarMatcher matcher = branch.matcher;
    size_t count = 0;
    while (count < tokens.size() && matcher.accept(tokens[count])) {
      ++count;
      if (matcher.is_terminated() && branch.kind != Kind::kFormat) return tokens.size();
    }
    most = std::max(most, count);
  }
  return most;
}

bool GrammarConstraint::release_call() {
  if (branches_.size() != 1 || branches_[0].kind != Kind::kCalls) return false;
  branches_.clear();
  return true;
}

GrammarConstraint::Step GrammarConstraint::accept(text::Token token, std::string_view bytes) {
  at_start_ = false;
  held_ += bytes;
  std::vector<Branch> alive;
  for (Branch& branch : branches_) {
    if (branch.matcher.accept(token)) alive.push_back(std::move(branch));
  }
  branches_ = std::move(alive);
  return resolve_branches();
}

GrammarConstraint::Step GrammarConstraint::resolve_branches() {
  const auto find_complete = [&](Kind kind) {
    return std::ranges::find_if(branches_, [&](const Branch& branch) {
      return branch.kind == kind && branch.matcher.is_terminated();
    });
  };
  if (const auto preamble = find_complete(Kind::kPreamble); preamble != branches_.end()) {
    branches_.erase(preamble);
    add(Kind::kFormat, grammars_.format, {});
  }

  Step step;
  step.ends_calls = find_complete(Kind::kCalls) != branches_.end();
  if (step.ends_calls || find_complete(Kind::kOpener) != branches_.end()) branches_.clear();
  const auto formatted =
      std::ranges::count_if(branches_, [](const Branch& branch) { return branch.kind >= Kind::kPreamble; });
  if (formatted == 0) {
    step.to_parse = std::exchange(held_, {});
  } else if (branches_.size() == 1 && branches_[0].kind == Kind::kFormat &&
             held_.size() > branches_[0].start) {
    step.formatted = std::exchange(held_, {}).substr(std::exchange(branches_[0].start, 0));
    step.ends_format = branches_[0].matcher.is_terminated();
  }
  return step;
}

GrammarConstraint::Step GrammarConstraint::finish() {
  Step step;
  auto format = std::ranges::find_if(branches_, [](Branch& branch) {
    return branch.kind == Kind::kFormat && branch.matcher.is_accepting();
  });
  if (format == branches_.end()) format = std::ranges::find(branches_, Kind::kFormat, &Branch::kind);
  if (format == branches_.end()) {
    step.to_parse = held_;
  } else {
    step.formatted = held_.substr(format->start);
  }
  branches_.clear();
  held_.clear();
  return step;
}

}  // namespace sluice::chat
