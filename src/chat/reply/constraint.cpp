#include "chat/reply/constraint.h"

#include <algorithm>
#include <utility>

namespace sluice::chat {

void Constraint::add(Kind kind, const Grammar& grammar, std::string_view so_far) {
  if (!grammar) return;
  text::Matcher matcher = *grammar;
  if (so_far.empty() || matcher.accept(so_far)) branches_.push_back({kind, std::move(matcher), held_.size()});
}

void Constraint::begin_answer(std::string_view so_far, bool may_reason) {
  if (may_reason) add(Kind::kOpener, grammars_.reasoning_opener, so_far);
  add(Kind::kOpener, grammars_.text_opener, so_far);
  add(Kind::kOpener, grammars_.hosted_opener, so_far);
  add(Kind::kCalls, grammars_.calls, so_far);
  add(Kind::kLeadIn, grammars_.lead_in, so_far);
  if (!grammars_.needs_lead_in) add(Kind::kFormat, grammars_.format, so_far);
  untouched_ = true;
}

void Constraint::begin_call(std::string_view so_far) {
  add(Kind::kCalls, grammars_.calls, so_far);
  untouched_ = false;
}

bool Constraint::awaits_call() const {
  return untouched_ && branches_.size() == 1 && branches_[0].kind == Kind::kCalls;
}

bool Constraint::allow(std::span<uint32_t> mask) {
  bool may_end = false;
  for (Branch& branch : branches_) {
    branch.matcher.allow(mask);
    may_end |= branch.matcher.may_end();
  }
  return may_end;
}

bool Constraint::release_call() {
  if (branches_.size() != 1 || branches_[0].kind != Kind::kCalls) return false;
  branches_.clear();
  return true;
}

Constraint::Step Constraint::accept(text::Token token, std::string_view bytes) {
  untouched_ = false;
  held_ += bytes;
  std::vector<Branch> alive;
  for (Branch& branch : branches_) {
    if (branch.matcher.accept(token)) alive.push_back(std::move(branch));
  }
  branches_ = std::move(alive);
  return settle();
}

Constraint::Step Constraint::settle() {
  const auto find_complete = [&](Kind kind) {
    return std::ranges::find_if(
        branches_, [&](const Branch& branch) { return branch.kind == kind && branch.matcher.must_end(); });
  };
  if (const auto lead_in = find_complete(Kind::kLeadIn); lead_in != branches_.end()) {
    branches_.erase(lead_in);
    add(Kind::kFormat, grammars_.format, {});
  }

  Step step;
  step.ends_calls = find_complete(Kind::kCalls) != branches_.end();
  if (step.ends_calls || find_complete(Kind::kOpener) != branches_.end()) branches_.clear();
  const auto formatted =
      std::ranges::count_if(branches_, [](const Branch& branch) { return branch.kind >= Kind::kLeadIn; });
  if (formatted == 0) {
    step.to_parse = std::exchange(held_, {});
  } else if (branches_.size() == 1 && branches_[0].kind == Kind::kFormat &&
             held_.size() > branches_[0].start) {
    step.formatted = std::exchange(held_, {}).substr(std::exchange(branches_[0].start, 0));
    step.ends_format = branches_[0].matcher.must_end();
  }
  return step;
}

Constraint::Step Constraint::finish() {
  Step step;
  auto format = std::ranges::find_if(
      branches_, [](Branch& branch) { return branch.kind == Kind::kFormat && branch.matcher.may_end(); });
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
