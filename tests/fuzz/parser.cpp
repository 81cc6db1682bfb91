// A byte of options, a dialect's name, a line feed, then a model's output.
#include "api/json.h"
#include "chat/dialects/dialect.h"
#include "chat/parse.h"
#include "fuzz/events.h"

using namespace sluice;
using fuzz::require;

namespace {

const std::vector<Tool> kTools = {
    {.name = "tide_table", .parameters = R"({"type": "object", "properties": {"harbour": {"type": "string"},
       "days": {"type": "integer"}, "list": {"type": "array"}, "either": {"type": ["number", "null"]}}})"},
    {.name = "note", .parameters = R"({"type": "object", "properties": {"body": {"type": "string"},
       "count": {"type": "integer"}, "done": {"type": "boolean"}, "more": {"type": "object"}}})"},
    {.name = "run"}};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input = fuzz::as_text(data, size);
  const size_t line_end = input.find('\n', 1);
  if (line_end == input.npos) return -1;
  const std::string_view raw = input.substr(line_end + 1);
  chat::ParseOptions options{.dialect = std::string(input.substr(1, line_end - 1)),
                             .tools = (data[0] & 1) != 0 ? kTools : std::vector<Tool>(),
                             .starts_in_reasoning = (data[0] & 2) != 0,
                             .cut_by_length = (data[0] & 4) != 0};
  if (chat::find_dialect(options.dialect) == nullptr) return -1;
  const std::string whole = chat::summarize(chat::parse_output(raw, options));
  api::parse_object(whole, "the turn");
  options.chunk = 1 + (data[0] >> 3);
  const std::vector<Event> events = chat::parse_output(raw, options);
  fuzz::require_well_formed(events);
  require(chat::summarize(events) == whole, "the chunk size changes nothing");
  return 0;
}
