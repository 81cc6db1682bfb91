#include "chat/parser/parser.h"

#include <algorithm>
#include <random>

#include "chat/white_space.h"

namespace sluice::chat {
namespace {

std::string random_letters(size_t count) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  std::string letters(count, ' ');
  for (char& letter : letters) letter = kLetters[random() % kLetters.size()];
  return letters;
}

}  // namespace

ParserState::ParserState(const Dialect& dialect, const ParserSetup& setup)
    : dialect(dialect),
      tools(setup.hide_calls ? std::span<const Tool>() : setup.tools),
      runs_python(!setup.hide_calls &&
                  std::ranges::any_of(
                      setup.tools, [](const Tool& tool) { return tool.hosted && tool.name == kPythonTool; })),
      hide_calls(setup.hide_calls),
      prefill_size(setup.prefill.size()),
      in_reasoning(setup.starts_in_reasoning) {
  input.push(setup.prefill);
}

void ParserState::pass(Channel channel, char byte) {
  if (input.position() < prefill_size) {
    output.prompt_text(channel, byte);
  } else {
    output.text(channel, byte);
  }
  if (!is_space(byte)) grammar_trigger.reset();
  input.advance();
}

void ParserState::start_call(std::string_view name, std::string_view written) {
  in_reasoning = false;
  std::string id = text::to_valid_utf8(written);
  if (id.empty())
    id = dialect.ids == CallIds::kNineLetters ? random_letters(9) : "call_" + random_letters(24);
  output.start_call(std::move(id), name);
}

Parser::Parser(const Dialect& dialect, const ParserSetup& setup)
    : state_(dialect, setup), parser_(dialect.is_harmony() ? parse_harmony(state_) : parse_turn(state_)) {}

void Parser::push(std::string_view bytes, std::vector<Event>& events) {
  state_.input.push(bytes);
  state_.output.take(events);
}

void Parser::finish(bool truncated, std::vector<Event>& events) {
  state_.input.close(truncated);
  parser_.result();
  state_.output.end();
  state_.output.take(events);
}

}  // namespace sluice::chat
