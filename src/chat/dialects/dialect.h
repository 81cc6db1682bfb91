// A dialect describes a model family's reasoning markers and tool call formats as data. It is the counterpart
// of a tool parser and a reasoning parser in vLLM. The parser and the grammars both use it.
//
// Markers are given as the model writes them, white space included. The grammars require exactly that. The
// parser accepts any white space between a marker's parts, and `"`, `'` or nothing in place of a `"`.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::chat {

enum class ArgumentSyntax {
  kJsonObject,  // {"name": ..., "arguments": {...}}
  kNamedJson,   // a name, then a JSON object
  kTagged,      // a name, then keys and raw values between tags
  kGemma,       // name{key:<|"|>text<|"|>}
  kPython,      // name(key='text')
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";
inline constexpr std::string_view kCdataOpen = "<![CDATA[";
inline constexpr std::string_view kCdataClose = "]]>";

// How much evidence the parser needs before it treats a format's first marker as the start of a tool call.
enum class Confidence {
  kUnambiguous,  // the marker is enough
  kAmbiguous,    // the marker could be ordinary text, so an offered tool must be named too
  kNearMiss,     // a malformed variant that models produce: the arguments must parse as well
};

enum class Place { kAnywhere, kLineStart, kAnswerStart };

// pairs = (key_open KEY key_close VALUE value_close)* end
struct Tags {
  std::string_view key_open;
  std::string_view key_close;
  std::string_view json_key_close;  // if set, replaces `key_close` before a JSON value
  std::string_view value_close;
  std::string_view end;
  bool trims_line_feeds = false;    // strip one from each end of a value
  bool closer_may_be_data = false;  // `value_close` may occur inside a value, so check what follows it
  bool python_literals = false;     // the template writes True and None
  bool cdata = false;               // a value may be an XML CDATA section
};

// section = section_open call (separator call)* section_close
// call    = open NAME name_close ARGUMENTS close
struct ToolCallFormat {
  ArgumentSyntax syntax = ArgumentSyntax::kJsonObject;
  std::string_view section_open;
  std::string_view open;
  std::string_view name_close;
  std::string_view close;
  std::string_view separator;
  std::string_view section_close;
  Tags tags;
  std::string_view arguments_key = "arguments";
  Confidence confidence = Confidence::kUnambiguous;
  Place place = Place::kAnywhere;
  std::string_view quote = kGemmaQuote;  // around a string, in Gemma's syntax

  // The first marker, which tells the parser to try this format. Empty if a call starts with its name.
  std::string_view trigger() const;
};

struct ReasoningMarkers {
  std::vector<std::string> open;  // the usual one first; empty for a model that does not reason
  std::vector<std::string> close;
  std::string label;         // follows the opener and is dropped, such as Gemma's "thought"
  std::string before_close;  // inserted around the closer when the server force-closes reasoning
  std::string after_close;
};

enum class CallIds {
  kRandom,
  kNineLetters,  // Mistral's template rejects any other length
  kInName,       // the name is written functions.NAME:N, and that is the id
};

// For a turn that is a series of messages, each with a header that says whom it is for. Headers are dropped.
// header = next_message? " " open NAME close
struct Recipients {
  std::string_view open;
  std::string_view close;
  std::string_view user;          // the NAME for the answer
  std::string_view next_message;  // starts each message but the first
};

struct Dialect {
  std::string_view name;
  std::vector<std::string_view> aliases;
  // A chat template is detected as this dialect if it contains every string of any one list.
  std::vector<std::vector<std::string_view>> template_markers;
  ReasoningMarkers reasoning;
  std::vector<ToolCallFormat> call_formats;      // the native format first
  std::vector<std::string_view> stops;           // end the turn
  std::vector<std::string_view> ignored_tokens;  // dropped wherever they appear
  std::vector<std::string_view> answer_open;     // dropped at the start of the answer
  std::vector<std::string_view> answer_close;    // dropped if an `answer_open` was seen
  CallIds ids = CallIds::kRandom;
  bool calls_end_reasoning = false;
  bool one_call = false;  // a turn ends with its first call
  Recipients recipients;
  std::vector<std::string_view> reasoning_parsers;         // the names that choose its reasoning markers
  std::vector<std::string_view> model_types;               // whose published models speak it
  std::shared_ptr<const std::deque<std::string>> strings;  // what the views point into

  bool is_harmony() const { return name == "harmony"; }
  std::vector<std::string_view> markers() const;
  // Whether `token` is part of a marker other than a stop token.
  bool uses(std::string_view token) const;
};

// The built-in ones, in detection order. The last, "none", is for a chat template with no tool calls; it
// still has a call format, so that `tool_choice` can be honoured.
std::span<const Dialect> dialects();

// These look at `plugins` first. By name or alias; null if there is none.
const Dialect* find_dialect(std::string_view name, std::span<const Dialect> plugins = {});
const Dialect* find_reasoning_parser(std::string_view name, std::span<const Dialect> plugins = {});
const Dialect* dialect_for_model_type(std::string_view model_type, std::span<const Dialect> plugins = {});
const Dialect& detect_dialect(std::string_view chat_template, std::span<const Dialect> plugins = {});

// The start of a tool call as the model would write it, from `open` up to the arguments.
std::string call_head(const Dialect& dialect, const ToolCallFormat& format, std::string_view name);

// The first tag or word of a marker.
std::string_view first_part(std::string_view marker);

// Whether the marker looks like a control token, such as <|tool_call>. Those never occur in prose, so they
// are never output as text, nor treated as quoted inside Markdown code.
bool is_control_marker(std::string_view marker);

}  // namespace sluice::chat
