#include "text/grammar.h"

#include <algorithm>

#include "text/bridge_call.h"
#include "text/free_memory.h"

namespace sluice::text {
namespace {

SluiceMatcher* clone(const SluiceMatcher* matcher) {
  BridgeCall call;
  return call.check(sluice_matcher_clone(matcher, call.output()));
}

}  // namespace

GrammarMatcher::GrammarMatcher(SluiceMatcher* handle) : handle_(handle, sluice_matcher_free) {}

GrammarMatcher::GrammarMatcher(const GrammarMatcher& other) : GrammarMatcher(clone(other.handle_.get())) {}

void GrammarMatcher::fill_bitmask(std::span<uint32_t> mask) {
  BridgeCall call;
  call.check(sluice_matcher_allow(handle_.get(), mask.data(), mask.size(), call.output()));
}

bool GrammarMatcher::accept(Token token) { return sluice_matcher_accept_token(handle_.get(), token); }

bool GrammarMatcher::accept(std::string_view bytes) {
  return sluice_matcher_accept_bytes(handle_.get(), bridge_bytes(bytes));
}

bool GrammarMatcher::is_accepting() { return sluice_matcher_may_end(handle_.get()); }

bool GrammarMatcher::is_terminated() const { return sluice_matcher_must_end(handle_.get()); }

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, std::vector<Token> excluded)
    : tokenizer_(tokenizer), excluded_(std::move(excluded)) {}

const SluiceGrammars* GrammarCompiler::tables() const {
  const std::lock_guard lock(mutex_);
  if (!tables_) {
    std::vector<SluiceBytes> tokens(tokenizer_.size());
    for (Token token = 0; token < tokenizer_.size(); ++token)
      tokens[token] = bridge_bytes(tokenizer_.bytes(token));
    for (const Token token : excluded_) {
      if (token >= 0 && token < tokenizer_.size()) tokens[token] = {};
    }
    BridgeCall call;
    tables_.reset(call.check(sluice_grammars_new(tokenizer_.handle_.get(), tokens.data(), tokens.size(),
                                                 call.output())),
                  sluice_grammars_free);
    return_free_memory();
  }
  return tables_.get();
}

GrammarMatcher GrammarCompiler::compile(GrammarKind kind, std::string_view definition) const {
  const std::string_view name = kind == GrammarKind::kLark    ? "lark"
                                : kind == GrammarKind::kRegex ? "regex"
                                                              : "json_schema";
  BridgeCall call;
  return GrammarMatcher(
      call.check(sluice_matcher_new(tables(), bridge_bytes(name), bridge_bytes(definition), call.output())));
}

Deadline GrammarCompiler::deadline_in(double seconds) const {
  tables();
  return std::chrono::steady_clock::now() +
         std::chrono::duration_cast<Deadline::duration>(std::chrono::duration<double>(seconds));
}

// A client that retries must not start the same work again, and no number of clients may use up the cores.
void GrammarCompiler::check_overdue(size_t definition_hash) const {
  constexpr size_t kMaxOverdue = 8;
  const std::lock_guard lock(mutex_);
  std::erase_if(overdue_, [](const Overdue& compile) {
    return compile.result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  if (std::ranges::count(overdue_, definition_hash, &Overdue::definition_hash) > 0) throw GrammarTimeout();
  if (overdue_.size() >= kMaxOverdue)
    throw std::runtime_error(
        "too many grammars that passed the time limit are still compiling; try again later");
}

GrammarMatcher GrammarCompiler::compile(GrammarKind kind, std::string_view definition,
                                        Deadline deadline) const {
  if (std::chrono::steady_clock::now() >= deadline) throw GrammarTimeout();
  const size_t hash = std::hash<std::string_view>()(definition);
  check_overdue(hash);
  std::future<GrammarMatcher> result = std::async(
      std::launch::async, [this, kind, copy = std::string(definition)] { return compile(kind, copy); });
  if (result.wait_until(deadline) == std::future_status::ready) return result.get();
  const std::lock_guard lock(mutex_);
  overdue_.push_back({hash, std::move(result)});
  throw GrammarTimeout();
}

}  // namespace sluice::text
