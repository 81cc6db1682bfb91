// A byte for the dialect, a byte of options, then a model's output.
#include "api/json.h"
#include "chat/dialects/dialect.h"
#include "chat/parse.h"
#include "fuzz/fuzz.h"
#include "text/utf8.h"

using namespace sluice;
using fuzz::require;

namespace {

const std::vector<Tool> kTools = {
    {.name = "tide_table", .parameters = R"({"type": "object", "properties": {"harbour": {"type": "string"},
       "days": {"type": "integer"}, "list": {"type": "array"}, "either": {"type": ["number", "null"]}}})"},
    {.name = "run"}};

void check(const std::vector<Event>& events) {
  bool in_call = false;
  for (const Event& event : events) {
    const bool is_argument = std::holds_alternative<CallArguments>(event);
    require(in_call || !(is_argument || std::holds_alternative<CallEnd>(event)), "a call starts first");
    in_call = is_argument || std::holds_alternative<CallStart>(event);
    std::visit(
        [](const auto& delta) {
          if constexpr (requires { delta.text; })
            require(!delta.text.empty() && delta.text == text::to_valid_utf8(delta.text), "text is whole");
        },
        event);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 2) return -1;
  const std::string_view raw = fuzz::as_text(data, size).substr(2);
  chat::ParseOptions options{.dialect = std::string(chat::dialects()[data[0] % chat::dialects().size()].name),
                             .tools = (data[1] & 1) != 0 ? kTools : std::vector<Tool>(),
                             .starts_in_reasoning = (data[1] & 2) != 0,
                             .cut_by_length = (data[1] & 4) != 0};
  const std::string whole = chat::summarize(chat::parse_output(raw, options));
  api::parse_object(whole, "the turn");
  options.chunk = 1 + (data[1] >> 3);
  const std::vector<Event> events = chat::parse_output(raw, options);
  check(events);
  require(chat::summarize(events) == whole, "the chunk size changes nothing");
  return 0;
}
