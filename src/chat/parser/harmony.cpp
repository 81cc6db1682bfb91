// The reasoning and tool parser for gpt-oss's Harmony format. Each message's header selects its channel.
#include <boost/json/serialize.hpp>

#include "chat/dialects/harmony.h"

#include "chat/parser/state.h"
#include "chat/parser/values.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

using namespace harmony;

// An unknown word in a header is skipped if a header marker follows within this many bytes. Otherwise it
// starts a body whose <|message|> is missing.
constexpr size_t kMaxJunkBytes = 96;
constexpr size_t kMaxWordBytes = 320;

struct Header {
  std::string_view channel;
  std::string recipient;
  bool has_marker = false;
};

class HarmonyParser {
 public:
  explicit HarmonyParser(ParserState& state) : state_(state), input_(state.input) {}

  Task run();

 private:
  Task read_header(Header& header);
  Task read_word(std::string& word);
  Task header_goes_on();
  Task read_body(Channel channel);
  Task read_call(const std::string& name);
  Task read_code();
  Task end_call(bool complete);
  Task sees_body_end(size_t ahead = 0);
  Task take(std::string_view marker);
  Task take_end();

  std::string function_named(const Header& header) const;

  ParserState& state_;
  Input& input_;
};

Task HarmonyParser::run() {
  if (state_.in_reasoning) co_await read_body(Channel::kReasoning);
  while (true) {
    Header header;
    if (!co_await read_header(header)) co_return true;
    if (header.recipient == kPythonTool && state_.runs_python) {
      co_await read_code();
      continue;
    }
    const std::string name = function_named(header);
    if (!name.empty() && co_await read_call(name)) continue;
    state_.grammar_trigger.reset();
    // A message to a tool that was not offered, such as `python`, is emitted as reasoning.
    const bool to_tool = !header.recipient.empty() && header.channel != "final";
    co_await read_body(to_tool || header.channel == "analysis" ? Channel::kReasoning : Channel::kAnswer);
  }
}

Task HarmonyParser::take(std::string_view marker) {
  if (!co_await input_.at(marker)) co_return false;
  input_.advance(marker.size());
  co_return true;
}

Task HarmonyParser::take_end() {
  for (const std::string_view marker : {kEnd, kCall, kReturn}) {
    if (co_await take(marker)) co_return true;
  }
  co_return false;
}

Task HarmonyParser::sees_body_end(size_t ahead) {
  for (const std::string_view marker : {kEnd, kCall, kReturn, kStart, kChannel}) {
    if (co_await input_.at(marker, ahead)) co_return true;
  }
  co_return co_await input_.peek(ahead) == Input::kEnd;
}

// False when the output ends before a body.
Task HarmonyParser::read_header(Header& header) {
  const size_t start = input_.position();
  state_.grammar_trigger =
      GrammarTrigger{GrammarTrigger::Kind::kAnswer, std::string(start == 0 ? kAssistant : ""), start};
  while (true) {
    co_await input_.skip_space();
    if (co_await take(kMessage)) break;
    if (co_await take_end()) {
      header = {.has_marker = true};
      continue;
    }
    if (co_await take(kChannel)) {
      if (input_.position() == start + kChannel.size() && state_.grammar_trigger)
        state_.grammar_trigger->prefix = kAssistant;
      header.has_marker = true;
      co_await input_.skip_space();
      for (const std::string_view channel : {"analysis", "commentary", "final"}) {
        if (co_await take(channel)) header.channel = channel;
      }
      continue;
    }
    if (co_await take(kStart) || co_await take(kConstrain)) {
      header.has_marker = true;
      continue;
    }
    const size_t word_start = input_.position();
    std::string word;
    if (!co_await read_word(word)) co_return false;
    if (word.starts_with("to=")) {
      if (word != "to=assistant" && word != "to=user" && word != "to=all") header.recipient = word.substr(3);
      header.has_marker = true;
      continue;
    }
    if (header.has_marker && (word == "assistant" || word == "json" || word == "code")) continue;
    if (co_await input_.peek() == Input::kEnd && input_.truncated() &&
        (header.has_marker || word.starts_with("<|")))
      co_return false;
    if (!word.starts_with('{') && co_await header_goes_on()) continue;
    input_.rewind(header.has_marker ? word_start : start);
    if (!header.has_marker) co_return true;
    break;
  }
  state_.output.marker();
  co_return true;
}

Task HarmonyParser::read_word(std::string& word) {
  for (int byte = co_await input_.peek(); byte != Input::kEnd && !is_space(byte);
       byte = co_await input_.peek()) {
    if (!word.empty() && (byte == '{' || word.size() == kMaxWordBytes || co_await input_.at("<|"))) break;
    word += static_cast<char>(byte);
    input_.advance();
  }
  co_return !word.empty();
}

Task HarmonyParser::header_goes_on() {
  for (size_t ahead = 0; ahead <= kMaxJunkBytes; ++ahead) {
    const int byte = co_await input_.peek(ahead);
    if (byte == Input::kEnd) break;
    if (byte != '<') continue;
    for (const std::string_view marker : {kMessage, kChannel, kConstrain}) {
      if (co_await input_.at(marker, ahead)) co_return true;
    }
    if (co_await sees_body_end(ahead)) break;
  }
  co_return false;
}

Task HarmonyParser::read_body(Channel channel) {
  state_.in_reasoning = channel == Channel::kReasoning;
  for (int byte = co_await input_.peek(); byte != Input::kEnd; byte = co_await input_.peek()) {
    if (byte == '<') {
      if (co_await sees_body_end()) break;
      if (co_await take(kMessage) || co_await take(kConstrain)) continue;
    }
    state_.pass(channel, static_cast<char>(byte));
  }
  if (co_await take_end()) state_.output.marker();
  state_.in_reasoning = false;
  co_return true;
}

// The name of the client's tool that the header calls, or empty.
std::string HarmonyParser::function_named(const Header& header) const {
  const OfferedTools& tools = state_.tools;
  const bool prefixed = header.recipient.starts_with(kFunctions);
  std::string name = header.recipient.substr(prefixed ? kFunctions.size() : 0);
  if (tools.has(name)) return name;
  // The model may have appended the content type, or stray punctuation, to the name.
  std::string stem = name.substr(0, name.size() - (name.ends_with("json") ? 4 : 0));
  if (!tools.has(stem)) stem.resize(stem.find_last_not_of(".,:;?!_-<>\"'") + 1);
  if (tools.has(stem)) return stem;
  return prefixed && !tools.empty() ? name : "";
}

// False if the body is not arguments.
Task HarmonyParser::read_call(const std::string& name) {
  Output& output = state_.output;
  co_await input_.skip_space();
  const bool no_arguments = co_await sees_body_end();
  if (!no_arguments && co_await input_.at("{")) {
    state_.start_call(name);
    ValueParser parser(input_, LiteralSyntax::kJson, true);
    co_return co_await end_call(co_await parser.arguments(output.arguments()));
  }
  std::string arguments = "{";
  if (!no_arguments) {
    const size_t start = input_.position();
    ValueParser parser(input_, LiteralSyntax::kJson);
    if (!co_await input_.at("\"") || !co_await parser.encoded_arguments(arguments)) {
      input_.rewind(start);
      co_return false;
    }
  }
  state_.start_call(name);
  output.arguments() = std::move(arguments);
  co_return co_await end_call(true);
}

Task HarmonyParser::read_code() {
  state_.start_call(kPythonTool);
  state_.grammar_trigger.reset();
  std::string code;
  for (; !co_await sees_body_end(); input_.advance()) code += static_cast<char>(co_await input_.peek());
  state_.output.arguments() = "{\"code\":" + boost::json::serialize(boost::json::string_view(code));
  co_return co_await end_call(true);
}

Task HarmonyParser::end_call(bool complete) {
  Output& output = state_.output;
  state_.grammar_trigger.reset();
  while (!co_await sees_body_end()) input_.advance();
  const bool cut = co_await input_.peek() == Input::kEnd && input_.truncated();
  if (complete && !cut) {
    output.end_call();
  } else {
    output.leave_call();
  }
  co_await take_end();
  co_return true;
}

}  // namespace

Task parse_harmony(ParserState& state) {
  HarmonyParser parser(state);
  co_return co_await parser.run();
}

}  // namespace sluice::chat
