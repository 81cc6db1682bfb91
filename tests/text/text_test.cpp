#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "text/byte_tokenizer.h"
#include "text/gemma4_loops.h"
#include "text/grammar.h"
#include "text/prompt_encoder.h"
#include "text/stop_strings.h"
#include "text/template.h"

namespace sluice::text {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StrEq;
using testing::Throws;
using testing::ThrowsMessage;

// SentencePiece conventions: a metaspace for spaces, a prefix space, and byte fallback tokens.
constexpr std::string_view kSentencePiece = R"({"version":"1.0",
  "added_tokens":[{"id":0,"content":"<s>","single_word":false,"lstrip":false,"rstrip":false,"normalized":false,"special":true}],
  "pre_tokenizer":{"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":false},
  "decoder":{"type":"Sequence","decoders":[{"type":"Replace","pattern":{"String":"▁"},"content":" "},{"type":"ByteFallback"},
    {"type":"Fuse"},{"type":"Strip","content":" ","start":1,"stop":0}]},
  "model":{"type":"BPE","byte_fallback":true,"vocab":{"<s>":0,"▁":1,"a":2,"▁a":3,"<0x0A>":4,"<":5,"s":6,">":7,"<s":8},
    "merges":["▁ a","< s","<s >"]}})";

std::string escaped(std::string_view before, std::string_view after) {
  return std::string(before).append(kEscapeMark).append(after);
}

TEST(Tokenizer, GivesEachTokensBytes) {
  const Tokenizer bytes(byte_tokenizer_json({"<|end|>"}, {"<think>"}));
  EXPECT_THAT(bytes.encode("é<|end|><think>", false), ElementsAre(0xC3, 0xA9, 256, 257));
  EXPECT_EQ(bytes.bytes(0xC3), "\xC3");
  EXPECT_EQ(bytes.piece(' '), "Ġ");
  EXPECT_EQ(bytes.bytes(bytes.size()), "");
  EXPECT_EQ(bytes.decode(std::vector<Token>{'a', 256, 257, -1, 9999}, true), "a<think>");
  EXPECT_FALSE(bytes.drops_first_space());

  const Tokenizer pieces(kSentencePiece);
  EXPECT_EQ(pieces.bytes(3), " a");
  EXPECT_EQ(pieces.bytes(4), "\n");
  EXPECT_TRUE(pieces.drops_first_space());
  EXPECT_THAT(pieces.encode("a a", false), ElementsAre(3, 3));
  EXPECT_THAT(pieces.encode_continuation("a a"), ElementsAre(2, 3));
}

TEST(Tokenizer, AnEscapedSpecialTokenEncodesAsText) {
  const Tokenizer bytes(byte_tokenizer_json({"<e>"}));
  EXPECT_THAT(bytes.encode_escaped(escaped("<e><", "e>")), ElementsAre(256, '<', 'e', '>'));
  EXPECT_EQ(bytes.decode(bytes.encode_escaped(escaped("a", kEscapeMark)), false), escaped("a", ""));
  // Here the BPE merges alone would produce the special token.
  EXPECT_THAT(Tokenizer(kSentencePiece).encode_escaped(escaped("<s><", "s>")), ElementsAre(0, 5, 6, 7));
}

TEST(Tokenizer, EncodesALongTextInChunksLosslessly) {
  const Tokenizer tokenizer(byte_tokenizer_json({"<s>"}));
  std::string text = "a";
  while (text.size() < kMaxChunkBytes + 999) text += "€<s>";
  const std::vector<Token> tokens = tokenizer.encode(text, true);
  EXPECT_EQ(tokens.size(), 1 + text.size() / 6 * 4);
  EXPECT_TRUE(tokenizer.decode(tokens, false) == text);
}

TEST(Tokenizer, RejectsEarlyOnlyTextFarOverTheLimit) {
  const std::string wide = "<" + std::string(98, 'w') + ">";
  const Tokenizer tokenizer(byte_tokenizer_json({wide}));
  std::string few_tokens;
  for (int index = 0; index < 2000; ++index) few_tokens += wide;
  EXPECT_NO_THROW(tokenizer.reject_if_far_too_long(few_tokens, 2000));
  EXPECT_NO_THROW(tokenizer.reject_if_far_too_long(std::string(100'000, 'a'), 50'000));
  // The estimate shows that the wide tokens at the end were not read.
  EXPECT_THAT([&] { tokenizer.reject_if_far_too_long(std::string(100'000, 'a') + few_tokens, 2000); },
              Throws<TooManyTokens>(testing::Field(&TooManyTokens::estimate, 300'000)));
}

TEST(Tokenizer, ReportsTheErrorInABrokenFile) {
  EXPECT_THAT([] { Tokenizer("{\"model\":"); }, ThrowsMessage<std::runtime_error>(HasSubstr("line 1")));
}

TEST(PromptEncoder, EqualsTheWholeTextsTokens) {
  const std::vector<std::string> parts = {
      "<s>", "a", " a", "\n", "a\n<", escaped("<", "s>"), std::string(700, 'a'), "a\na"};
  std::mt19937 random(1);
  for (const std::string& json : {std::string(kSentencePiece), byte_tokenizer_json({"<s>"})}) {
    const Tokenizer tokenizer(json);
    const PromptEncoder encoder(tokenizer);
    std::string text;
    for (int turn = 0; turn < 60; ++turn) {
      for (int i = 0; i < 5; ++i)
        text += parts[turn % 20 < 10 ? random() % parts.size() : 1 + random() % (parts.size() - 1)];
      ASSERT_EQ(encoder.encode(text).tokens, tokenizer.encode_escaped(text));
    }
  }
}

TEST(PromptEncoder, EncodesOnlyWhatIsNew) {
  const Tokenizer tokenizer(byte_tokenizer_json({"<s>"}));
  for (const std::string separator : {"<s>", "\n"}) {
    const PromptEncoder encoder(tokenizer);
    std::string text;
    for (int line = 0; line < 3000; ++line) text += "line " + std::to_string(line) + separator;
    encoder.encode(text);
    const size_t cold = encoder.bytes_encoded();
    EXPECT_EQ(cold, text.size());
    encoder.encode(text + "and one more");
    EXPECT_LT(encoder.bytes_encoded() - cold, 2200U);
  }
}

TEST(PromptEncoder, SplitsAVeryLongLineOnACharacterBoundary) {
  const Tokenizer tokenizer(byte_tokenizer_json({"<s>"}));
  const PromptEncoder encoder(tokenizer);
  std::string text;
  while (text.size() < (2U << 20) + 999) text += "€";
  EXPECT_EQ(encoder.encode(text).tokens.size(), text.size());
  encoder.encode(text + "€");
  EXPECT_LT(encoder.bytes_encoded() - text.size(), 2000U);
}

TEST(PromptEncoder, CountsTheTokensBeforeAnOffset) {
  const Tokenizer tokenizer(byte_tokenizer_json({"<s>"}));
  const size_t offsets[] = {5, 8};
  EXPECT_THAT(PromptEncoder(tokenizer).encode("ab<s>cdef", offsets).shared_tokens, ElementsAre(3, 5));
}

TEST(Utf8, NeverSplitsACharacter) {
  Utf8Stream stream;
  std::string out;
  stream.push("a\xF0\x9F", out);
  EXPECT_EQ(out, "a");
  stream.push("\x9A\xA4", out);
  EXPECT_EQ(out, "a🚤");
  EXPECT_EQ(to_valid_utf8("\xC0\xAF|\xED\xA0\x80|\xE2\x82|\xF4\x90|\xE2"), "��|���|�|��|�");
}

TEST(StopStrings, AgreeWithASearchOfTheWholeText) {
  std::mt19937 random(2);
  const auto word = [&](size_t size) {
    std::string text;
    while (text.size() < size) text += "ab"[random() % 2];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const std::string stop = word(1 + random() % 5);
    const std::string text = word(random() % 20);
    StopStrings stops({stop, ""});
    std::string shown;
    bool stopped = false;
    for (size_t at = 0; at < text.size() && !stopped;) {
      std::string_view piece = std::string_view(text).substr(at, 1 + random() % 4);
      at += piece.size();
      stopped = stops.push(piece, shown) != nullptr;
    }
    stops.flush(shown);
    ASSERT_EQ(stopped, text.find(stop) != std::string::npos);
    ASSERT_EQ(shown, text.substr(0, text.find(stop)));
  }
}

TEST(Template, WritesValuesAsPythonDoes) {
  const auto render = [](std::string_view source) {
    return Template(source).render(R"({"v":{"b":[1.0,1e-7,null,true],"a":"é<"}})");
  };
  EXPECT_EQ(render("{{ v | tojson }}"), R"({"b": [1.0, 1e-07, null, true], "a": "é<"})");
  EXPECT_EQ(render("{{ v.a | tojson(ensure_ascii=True) }} {{ v.b[1] }} {{ v.b[2] }}"),
            R"("\u00e9<" 1e-07 None)");
  EXPECT_EQ(render("{{ {'k': [1], 'e': {}} | tojson(indent=1, sort_keys=True) }}"),
            "{\n \"e\": {},\n \"k\": [\n  1\n ]\n}");
  EXPECT_EQ(render("{{ v }}"), "{'b': [1.0, 1e-07, None, True], 'a': 'é<'}");
  EXPECT_EQ(render("{{ v.a is sequence }} {{ none is iterable }}"), "True False");
  EXPECT_EQ(render("{% generation %}\r\na\r\nb{%- endgeneration %}"), "a\nb");
}

TEST(Template, ReportsErrorsAndStopsAtTheStepLimit) {
  EXPECT_THAT([] { Template("{{ raise_exception('No way.') }}").render("{}"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("No way.")));
  EXPECT_THAT([] { Template("\n{% if %}"); }, ThrowsMessage<std::runtime_error>(HasSubstr(":2")));
  EXPECT_THAT([] { Template("{% for i in range(9999) %}x{% endfor %}", 1000).render("{}"); },
              ThrowsMessage<TemplateTooCostly>(HasSubstr("limit of 1000 steps")));
}

TEST(Template, LimitsOutputSizeAndRecursion) {
  const auto too_long =
      ThrowsMessage<TemplateTooCostly>(StrEq("it writes more than the limit of 134217728 bytes"));
  EXPECT_THAT(
      [] { Template("{% set a = 'a' * 999999 %}{% for i in range(999) %}{{ a }}{% endfor %}").render("{}"); },
      too_long);
  std::string deep = R"({"deep":)" + std::string(100, '[');
  for (int index = 0; index < 9000; ++index) deep += "0,";
  deep += "0" + std::string(100, ']') + "}";
  EXPECT_THAT([&] { Template("{{ deep | tojson(indent=200) | length }}").render(deep); }, too_long);
  EXPECT_THAT([] { Template("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}").render("{}"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("recursion limit")));
  EXPECT_THAT([] { Template("{% include 'config.json' %}").render("{}"); }, Throws<std::runtime_error>());
}

std::string searching(const std::string& body) {
  return "{%- set s = namespace(done=false) -%}{%- for i in range(9999) -%}\n" + body + "\n{%- endfor -%}.";
}

TEST(Template, OtherTemplatesSearchLoopsRunAsWritten) {
  const std::string work = "{{ i }}{% if i == 2 %}{% set s.done = true %}{% else %},{% endif %}";
  for (const std::string& body : {"{% if not s.done %}" + work + "{{ '{% endif %}'[:0] }} \n{%- endif %}",
                                  "{%- if s.done -%}\n{%- elif true -%}" + work + "{%- endif -%}"}) {
    EXPECT_EQ(Template(searching(body)).render("{}"), "0,1,2.") << body;
    EXPECT_THROW(Template(searching(body), 1000).render("{}"), TemplateTooCostly) << body;
  }
}

TEST(Template, LoopsThatAreNotSearchesAreUnchanged) {
  for (const char* body :
       {"{% if not s.done %}a{% else %}b{% endif %}", "{% if not s.done %}a{% elif i %}b{% endif %}",
        "{% if not s.done %}a{% endif %}b", "a{% if not s.done %}{% endif %}",
        "{{ i }}{% if not s.done %}{% endif %}", "{% if not s.done %}{% endif %}{% set s.done = false %}",
        "{% if not s.done or i %}a{% endif %}", "{% if not i.done %}a{% endif %}",
        "{% if not loop.first %}a{% endif %}", "{% if s.done %}a{% endif %}",
        "{% if s.done %} {% else %}a{% endif %}", "{% if s.done %}{% if i %}a{% endif %}{% endif %}",
        "{% if not s.done %}{% endif %}{% else %}a",
        "{% if not s.done %}{% raw %}{% endif %}{% endraw %}{% endif %}"}) {
    EXPECT_EQ(add_gemma4_loop_breaks(searching(body)), searching(body));
  }
}

TEST(Template, BreaksGemma4sSearchLoopOnlyIfItsGuardComesFirst) {
  const auto source = [](const std::string& before_guard) {
    return "{%- set loop_messages = range(9999) -%}{%- set next_nt = namespace(found=false) -%}"
           "{%- for once in [0] -%}{%- for j in range(loop.index0 + 1, loop_messages | length) -%}\n  " +
           before_guard +
           "{%- if not next_nt.found -%}{{ j }}{% set next_nt.found = j == 2 %}{%- endif -%}"
           "{%- endfor -%}{%- endfor -%}";
  };
  EXPECT_EQ(Template(source(""), 1000).render("{}"), "12");
  EXPECT_EQ(add_gemma4_loop_breaks(source("x")), source("x"));
}

// A chat template's variables for `count` rounds of a question, a tool call, its result and an answer.
std::string tool_rounds(int count) {
  std::string messages;
  for (int round = 0; round < count; ++round) {
    messages += round > 0 ? "," : "";
    messages += R"({"role":"user","content":"q"},
        {"role":"assistant","content":"","tool_calls":[{"id":"1","function":{"name":"f","arguments":{}}}]},
        {"role":"tool","tool_call_id":"1","content":"r"}, {"role":"assistant","content":"a"})";
  }
  return R"({"bos_token":"<bos>","messages":[)" + messages + "]}";
}

TEST(Template, OfThePublishedTemplatesOnlyGemma4sAreRewritten) {
  const std::filesystem::path folder = SLUICE_SOURCE_DIR "/build/templates";  // `make test-build` fills it
  int rewritten = 0;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder)) {
    SCOPED_TRACE(file);
    std::ifstream stream(file);
    const std::string source(std::istreambuf_iterator<char>(stream), {});
    if (!file.filename().string().starts_with("gemma-4")) {
      EXPECT_TRUE(add_gemma4_loop_breaks(source) == source);
      continue;
    }
    ++rewritten;
    // An extra space defeats the exact match, which gives the template as its publisher wrote it.
    std::string original = source;
    for (size_t at = 0; (at = original.find("{%- for", at)) != std::string::npos;)
      original.insert(at += 3, " ");
    ASSERT_TRUE(add_gemma4_loop_breaks(original) == original);
    EXPECT_EQ(Template(source).render(tool_rounds(3)), Template(original).render(tool_rounds(3)));

    constexpr int kRounds = 500;
    constexpr uint64_t kLinearSteps = uint64_t{1500} * kRounds;
    EXPECT_NO_THROW(Template(source, kLinearSteps).render(tool_rounds(kRounds)));
    EXPECT_THROW(Template(original, kLinearSteps).render(tool_rounds(kRounds)), TemplateTooCostly);
  }
  EXPECT_GT(rewritten, 0);
}

TEST(Grammar, FillsTheBitmaskAndCopiesAreIndependent) {
  const Tokenizer tokenizer(byte_tokenizer_json({"<e>"}));
  const GrammarCompiler grammars(tokenizer, {256});
  GrammarMatcher matcher = grammars.compile(GrammarKind::kRegex, "[ab<](e>)?");
  GrammarMatcher copy = matcher;
  std::vector<uint32_t> mask(10);
  matcher.fill_bitmask(mask);
  EXPECT_THAT(mask, ElementsAre(0, 1U << ('<' % 32), 0, 6, 0, 0, 0, 0, 0, 0));
  EXPECT_TRUE(matcher.accept(Token{'a'}) && matcher.is_accepting() && !matcher.is_terminated());
  EXPECT_TRUE(matcher.accept("e>") && matcher.is_terminated());
  EXPECT_FALSE(copy.is_accepting() || copy.accept(Token{256}));
  EXPECT_THROW(grammars.compile(GrammarKind::kRegex, "("), std::runtime_error);
}

}  // namespace
}  // namespace sluice::text
