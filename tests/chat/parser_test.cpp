#include "chat/parser/parser.h"

#include <fstream>
#include <random>

#include "chat/turn.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

using testing::HasSubstr;

const std::vector<Tool>& note_tool() {
  static const std::vector<Tool> tools = {{.name = "note", .parameters = R"({"type":"object","properties":{
      "body":{"type":"string"},"title":{"type":["string","null"]},"count":{"type":"integer"},"done":{"type":"boolean"},
      "tags":{"type":"array","items":{"type":"string"}},"more":{"type":"object"}}})"}};
  return tools;
}

TEST(Parser, ReadsEveryCaseAtEveryChunkSize) {
  for (const std::string file : {"dialects-core", "dialects-more", "faults"}) {
    std::ifstream lines(SLUICE_SOURCE_DIR "/tests/chat/cases/" + file + ".jsonl");
    int count = 0;
    for (std::string line; std::getline(lines, line); ++count) {
      const json::value entry = parse_json(line).value();
      const std::string_view raw = string_member(entry, "raw");
      ParseOptions options{.dialect = std::string(string_member(entry, "dialect")),
                           .tools = member(entry, "tools") != nullptr ? read_tools(line) : note_tool(),
                           .starts_in_reasoning = string_member(entry, "starts_in") == "reasoning",
                           .cut_by_length = string_member(entry, "finish") == "length"};
      for (; options.chunk <= raw.size(); ++options.chunk) {
        const json::value got = accumulate_turn(parse_output(raw, options));
        EXPECT_EQ(got, entry.at("expect")) << entry.at("id") << " in chunks of " << options.chunk;
        if (got != entry.at("expect")) break;
      }
    }
    EXPECT_GE(count, 70) << file;
  }
}

// Writes turns as a dialect's model would.
class TurnWriter {
 public:
  TurnWriter(const Dialect& dialect, unsigned seed) : dialect_(dialect), random_(seed) {}

  std::string raw;
  json::value expected;

  void write() {
    std::vector<ToolCallFormat> call_formats = dialect_.call_formats;
    std::erase_if(call_formats,
                  [](const ToolCallFormat& format) { return format.confidence == Confidence::kNearMiss; });
    const ToolCallFormat format = call_formats.empty() ? ToolCallFormat{.syntax = ArgumentSyntax::kNamedJson}
                                                       : call_formats[random_() % call_formats.size()];
    const size_t count = random_() % (dialect_.one_call ? 2 : 4);
    const std::string reasoning = dialect_.reasoning.open.empty() || random_() % 2 == 0 ? "" : prose();
    const std::string content =
        count > 0 && (format.place == Place::kAnswerStart || random_() % 2 == 0) ? "" : prose();
    const ReasoningMarkers& markers = dialect_.reasoning;
    if (!reasoning.empty())
      raw = markers.open[0] + markers.label + "\n" + reasoning + markers.before_close + markers.close[0] +
            markers.after_close;
    if (dialect_.is_harmony() && !content.empty()) raw += "<|start|>assistant<|channel|>final<|message|>";
    raw += content;
    json::array calls;
    for (size_t i = 0; i < count; ++i) {
      const json::object arguments = random_arguments();
      calls.push_back(json::object{{"name", "note"}, {"arguments", arguments}});
      raw += i > 0 ? std::string(format.separator)
                   : (content.empty() ? "" : "\n") + std::string(format.section_open);
      raw += dialect_.is_harmony()
                 ? "<|end|><|start|>assistant<|channel|>commentary to=functions.note<|message|>"
                 : call_head(dialect_, format, "note");
      raw += written(format, arguments) + std::string(format.close);
    }
    if (count > 0) raw += format.section_close;
    expected = turn(reasoning, content, json::serialize(calls));
  }

 private:
  std::string text() {
    static const std::vector<std::string> pieces = {"a",  "Z",  " ", "\n", "\t", "\"",  "'",    "\\",   "{",
                                                    "}",  "[",  "]", "(",  ",",  ":",   "=",    "<",    ">",
                                                    "</", "<|", "é", "港", "🚤", "007", "true", "&amp;"};
    std::string out;
    for (size_t size = random_() % 12; size > 0; --size) out += pieces[random_() % pieces.size()];
    return out;
  }

  std::string prose() { return "So " + text() + "."; }

  json::object random_arguments() {
    const json::object all{{"body", "(" + text() + ")"},
                           {"count", static_cast<int>(random_() % 200) - 100},
                           {"done", random_() % 2 == 0},
                           {"tags", json::array{text(), text()}},
                           {"more", json::object{{"k", json::array{nullptr, json::object()}}}}};
    json::object some;
    for (const auto& [key, value] : all) {
      if (random_() % 2 == 0) some[key] = value;
    }
    return some;
  }

  static std::string in_gemma(const json::value& value, std::string_view quote) {
    if (value.is_string()) return std::string(quote).append(value.get_string()).append(quote);
    std::string items;
    if (value.is_array()) {
      for (const json::value& item : value.get_array())
        items += (items.empty() ? "" : ",") + in_gemma(item, quote);
      return "[" + items + "]";
    }
    if (!value.is_object()) return json::serialize(value);
    for (const auto& [key, item] : value.get_object())
      items += (items.empty() ? "" : ",") + std::string(key) + ":" + in_gemma(item, quote);
    return "{" + items + "}";
  }

  static std::string written(const ToolCallFormat& format, const json::object& arguments) {
    if (format.syntax == ArgumentSyntax::kGemma) return in_gemma(arguments, format.quote);
    if (format.syntax == ArgumentSyntax::kNamedJson) return json::serialize(arguments);
    if (format.syntax == ArgumentSyntax::kJsonObject) return json::serialize(arguments) + "}";
    const Tags& tags = format.tags;
    std::string pairs;
    for (const auto& [key, value] : arguments) {
      if (format.syntax == ArgumentSyntax::kPython) {
        pairs.append(pairs.empty() ? "" : ", ").append(key).append("=").append(json::serialize(value));
      } else {
        pairs.append(tags.key_open)
            .append(key)
            .append(value.is_string() || tags.json_key_close.empty() ? tags.key_close : tags.json_key_close);
        pairs.append(value.is_string() ? std::string(value.get_string()) : json::serialize(value))
            .append(tags.value_close);
      }
    }
    return format.syntax == ArgumentSyntax::kPython ? "(" + pairs + ")" : pairs.append(tags.end);
  }

  const Dialect& dialect_;
  std::mt19937 random_;
};

std::vector<Event> parse_in_random_chunks(const Dialect& dialect, std::string_view raw, bool truncated,
                                          std::mt19937& random) {
  Parser parser(dialect, {.tools = note_tool()});
  std::vector<Event> events;
  while (!raw.empty()) {
    const size_t size = 1 + random() % std::min<size_t>(raw.size(), 9);
    parser.push(raw.substr(0, size), events);
    raw.remove_prefix(size);
  }
  parser.finish(truncated, events);
  events.emplace_back(Finished{});
  return events;
}

TEST(Parser, RoundTripsRandomTurns) {
  std::mt19937 random(1);
  for (const Dialect& dialect : dialects()) {
    for (unsigned seed = 0; seed < 200; ++seed) {
      TurnWriter writer(dialect, seed);
      writer.write();
      ASSERT_EQ(accumulate_turn(parse_in_random_chunks(dialect, writer.raw, false, random)), writer.expected)
          << dialect.name << "\n"
          << writer.raw;
    }
  }
}

TEST(Parser, ATruncatedTurnGivesOnlyCompleteToolCalls) {
  std::mt19937 random(2);
  for (const Dialect& dialect : dialects()) {
    for (unsigned seed = 0; seed < 200; ++seed) {
      TurnWriter writer(dialect, seed);
      writer.write();
      const std::string cut = writer.raw.substr(0, random() % writer.raw.size());
      const json::value got = accumulate_turn(parse_in_random_chunks(dialect, cut, true, random));
      const json::array& whole = writer.expected.at("tool_calls").as_array();
      const json::array& calls = got.at("tool_calls").as_array();
      ASSERT_TRUE(calls.size() <= whole.size() && std::equal(calls.begin(), calls.end(), whole.begin()))
          << cut;
      ASSERT_THAT(std::string(string_member(got, "content")), testing::Not(HasSubstr("note")))
          << dialect.name << "\n"
          << cut;
    }
  }
}

TEST(Parser, JunkParsesTheSameInAnyChunks) {
  std::mt19937 random(3);
  for (const Dialect& dialect : dialects()) {
    std::vector<std::string> pieces = {"note",
                                       "{",
                                       "}",
                                       "[",
                                       "]",
                                       "(",
                                       ")",
                                       "\"",
                                       "\\",
                                       "\\u",
                                       ":",
                                       ",",
                                       "=",
                                       " ",
                                       "\n",
                                       "```",
                                       "body",
                                       "1",
                                       "\xE2",
                                       "é",
                                       "{\"name\": \"note\", \"arguments\": ",
                                       " to=functions.note",
                                       "<|message|>"};
    for (const std::string_view marker : dialect.markers()) pieces.emplace_back(marker);
    for (const ToolCallFormat& format : dialect.call_formats)
      pieces.push_back(std::string(format.section_open) + call_head(dialect, format, "note"));
    for (int round = 0; round < 400; ++round) {
      std::string junk;
      for (size_t size = random() % 25; size > 0; --size) junk += pieces[random() % pieces.size()];
      junk += ".";
      const bool cut = random() % 2 == 0;
      ASSERT_EQ(
          accumulate_turn(parse_in_random_chunks(dialect, junk, cut, random)),
          accumulate_turn(parse_output(
              junk, {.dialect = std::string(dialect.name), .tools = note_tool(), .cut_by_length = cut})))
          << dialect.name << "\n"
          << junk;
    }
  }
}

TEST(Parser, StreamsArgumentsButHoldsTheLastBrace) {
  const std::pair<const char*, const char*> openings[] = {
      {"gemma4", "<|tool_call>call:note{body:<|\"|>so far"},
      {"harmony", "<|channel|>commentary to=functions.note<|message|>{\"body\":\"so far"},
      {"qwen3_coder", "<tool_call>\n<function=note>\n<parameter=body>\nso far"},
      {"hermes", "<tool_call>\n{\"name\": \"note\", \"arguments\": {\"body\":\"so far"},
      {"pythonic", "[note(body='so far"}};
  for (const auto& [name, opening] : openings) {
    Parser parser(*find_dialect(name), {.tools = note_tool()});
    std::vector<Event> events;
    parser.push(opening, events);
    ASSERT_EQ(events.size(), 2U) << name;
    EXPECT_EQ(std::get<CallArguments>(events[1]).text, "{\"body\":\"so far");
  }
  const auto events = parse_output("<|tool_call>call:note{count:1}",
                                   {.dialect = "gemma4", .tools = note_tool(), .cut_by_length = true});
  ASSERT_EQ(events.size(), 3U);
  EXPECT_EQ(std::get<CallArguments>(events[1]).text, "{\"count\":1");
}

// Each near miss here is parsed to the end of the text before it fails. Without the limit on backtracking
// this takes hours.
TEST(Parser, BacktrackingIsBoundedAndKeepsTheText) {
  std::string raw;
  while (raw.size() < 1000000) raw += "<function=note>\n<parameter=body>\nx\n";
  EXPECT_TRUE(accumulate_turn(parse_output(raw, {.dialect = "qwen3_coder", .tools = note_tool()})) ==
              turn("", raw));
}

TEST(Parser, GivesToolCallIdsInTheDialectsFormat) {
  const auto id = [](const char* dialect, const char* raw) {
    return std::get<CallStart>(parse_output(raw, {.dialect = dialect, .tools = note_tool()})[0]).id;
  };
  EXPECT_EQ(
      id("kimi_k2",
         "<|tool_calls_section_begin|><|tool_call_begin|>functions.note:7<|tool_call_argument_begin|>{}"),
      "functions.note:7");
  EXPECT_THAT(id("mistral", "[TOOL_CALLS]note[ARGS]{}"), testing::MatchesRegex("[A-Za-z0-9]{9}"));
  EXPECT_NE(id("pythonic", "[note()]"), id("pythonic", "[note()]"));
}

TEST(Parser, RefusesAnUnknownDialectOrToolFileByName) {
  EXPECT_THAT(
      [] { parse_output("", {.dialect = "klingon"}); },
      testing::ThrowsMessage<RequestError>(testing::AllOf(HasSubstr("\"klingon\""), HasSubstr("qwen3_xml"))));
  EXPECT_THAT([] { read_tools("[{}]"); }, testing::ThrowsMessage<RequestError>(HasSubstr("tool 0")));
  EXPECT_EQ(read_tools("\xEF\xBB\xBF[\r\n{\"name\":\"a\",\"input_schema\":{}}]\r\n")[0].parameters, "{}");
}

}  // namespace
}  // namespace sluice::chat
