// How a family of models marks reasoning and tool calls, as data. The parser and the grammars both read it.
//
// Markers are written as the model writes them, white space included. The grammars ask for exactly that; the
// parser takes any white space between a marker's parts, and either quote or none for a `"`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::chat {

enum class Codec {
  kJsonObject,  // {"name": ..., "arguments": {...}}
  kNamedJson,   // a name, then a JSON object
  kTagged,      // a name, then keys and raw values between tags
  kGemma,       // name{key:<|"|>text<|"|>}
  kPython,      // name(key='text')
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// What it takes to believe that a form's first marker opens a call.
enum class Trust {
  kMarked,    // the marker is enough
  kUnmarked,  // it could be ordinary text, so an offered tool must be named too
  kNearMiss,  // the model is not meant to write this form, so its arguments must also parse
};

enum class Place { kAnywhere, kLineStart, kAnswerStart };

// pairs = (key_open KEY key_close VALUE value_close)* end
struct Tags {
  std::string_view key_open;
  std::string_view key_close;
  std::string_view json_key_close;  // if set, the tag gives the type: this one for JSON, the other for text
  std::string_view value_close;
  std::string_view end;
  bool trims_line_feeds = false;    // one from each end of a value
  bool closer_may_be_data = false;  // only what follows a closer shows that it is one
  bool python_literals = false;     // the template writes True and None
};

// section = section_open call (separator call)* section_close
// call    = open NAME name_close ARGUMENTS close
struct CallForm {
  Codec codec = Codec::kJsonObject;
  std::string_view section_open;
  std::string_view open;
  std::string_view name_close;
  std::string_view close;
  std::string_view separator;
  std::string_view section_close;
  Tags tags;
  std::string_view arguments_key = "arguments";
  Trust trust = Trust::kMarked;
  Place place = Place::kAnywhere;

  // The first marker, by which the form is noticed.
  std::string_view trigger() const;
};

struct ReasoningMarkers {
  std::vector<std::string> open;  // the usual spelling first; empty for a model that does not reason
  std::vector<std::string> close;
  std::string label;         // follows the opener, and is not reasoning
  std::string before_close;  // what the server writes around the closer when it ends a block itself
  std::string after_close;
};

enum class CallIds {
  kRandom,
  kNineLetters,  // the template takes no other length
  kInName,       // the name is written functions.NAME:N, and that is the id
};

struct Dialect {
  std::string_view name;
  std::vector<std::string_view> aliases;
  // A template speaks it if it holds every string of any one list.
  std::vector<std::vector<std::string_view>> signs;
  ReasoningMarkers reasoning;
  std::vector<CallForm> forms;                 // the model's own form first
  std::vector<std::string_view> stops;         // end the turn
  std::vector<std::string_view> noise;         // dropped wherever it appears
  std::vector<std::string_view> answer_open;   // dropped from the start of the answer...
  std::vector<std::string_view> answer_close;  // ...and then so is this
  CallIds ids = CallIds::kRandom;
  bool calls_end_reasoning = false;
  bool one_call = false;  // a turn ends with its first call

  bool is_harmony() const { return name == "harmony"; }
  std::vector<std::string_view> markers() const;
  // Whether a token with this spelling is part of a marker, other than a stop.
  bool uses(std::string_view token) const;
};

// In the order in which templates are tested for them. The last, "none", is for a template that
// shows no calls; it has a form so that `tool_choice` can still be met.
std::span<const Dialect> dialects();

// By name or alias; null if there is none.
const Dialect* find_dialect(std::string_view name);
const Dialect& detect_dialect(std::string_view chat_template);

struct NamedReasoning {
  std::string_view name;     // for --reasoning-parser
  std::string_view dialect;  // whose markers it means
};
std::span<const NamedReasoning> reasoning_parsers();

// A call as the model would write it, from its `open` up to its arguments.
std::string call_head(const Dialect& dialect, const CallForm& form, std::string_view name);

// The first tag or word of a marker.
std::string_view first_part(std::string_view marker);

// Whether no prose would hold this marker, so that it is never shown and never taken for a quotation.
bool is_private(std::string_view marker);

}  // namespace sluice::chat
