// The C interface of the Rust crates. No panic crosses it.
//
// A function that takes a SluiceOutput writes its result there. On failure it returns false or null, and
// writes the cause there instead.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

struct SluiceTokenizer;
struct SluiceTemplate;
struct SluiceGrammars;
struct SluiceMatcher;

struct SluiceBytes {
  const char* data;
  size_t size;
};

struct SluiceOutput {
  void* context;
  void (*write)(void* context, SluiceBytes bytes);
};

SluiceTokenizer* sluice_tokenizer_new(SluiceBytes json, SluiceOutput out);
void sluice_tokenizer_free(SluiceTokenizer* tokenizer);
// Writes 32-bit ids.
bool sluice_tokenizer_encode(const SluiceTokenizer* tokenizer, SluiceBytes text, bool add_special_tokens,
                             SluiceOutput out);
// Writes two 32-bit numbers for each token, special tokens included: the characters that it starts and ends
// at.
bool sluice_tokenizer_offsets(const SluiceTokenizer* tokenizer, SluiceBytes text, bool add_special_tokens,
                              SluiceOutput out);
// Writes 32-bit ids. After added tokens are matched, a single `mark` is removed and a pair becomes one.
bool sluice_tokenizer_encode_marked(const SluiceTokenizer* tokenizer, SluiceBytes text, char32_t mark,
                                    SluiceOutput out);
bool sluice_tokenizer_decode(const SluiceTokenizer* tokenizer, const int32_t* ids, size_t count,
                             bool skip_special_tokens, SluiceOutput out);
bool sluice_tokenizer_piece(const SluiceTokenizer* tokenizer, int32_t id, SluiceOutput out);
// Negative when there is no such token.
int32_t sluice_tokenizer_find(const SluiceTokenizer* tokenizer, SluiceBytes piece);
// For each id in order, writes a 32-bit word that holds its byte length and the flags below, then its bytes.
bool sluice_tokenizer_vocabulary(const SluiceTokenizer* tokenizer, SluiceOutput out);
constexpr uint32_t kSluiceTokenAdded = 1U << 31;
constexpr uint32_t kSluiceTokenSpecial = 1U << 30;
constexpr uint32_t kSluiceTokenIgnoresContext = 1U << 29;  // it is matched whatever comes before it

// `format_time` serves strftime_now: it fills `buffer` and returns the length.
SluiceTemplate* sluice_template_new(SluiceBytes source, uint64_t max_steps,
                                    size_t (*format_time)(const char* format, char* buffer, size_t size),
                                    SluiceOutput out);
void sluice_template_free(SluiceTemplate* chat_template);
bool sluice_template_render(const SluiceTemplate* chat_template, SluiceBytes context_json, SluiceOutput out);

// `tokens` has each id's bytes, or none for a token that no grammar may produce. The tokenizer may be freed
// first.
SluiceGrammars* sluice_grammars_new(const SluiceTokenizer* tokenizer, const SluiceBytes* tokens, size_t count,
                                    SluiceOutput out);
void sluice_grammars_free(SluiceGrammars* grammars);

// `kind` is "lark", "regex" or "json_schema".
SluiceMatcher* sluice_matcher_new(const SluiceGrammars* grammars, SluiceBytes kind, SluiceBytes definition,
                                  SluiceOutput out);
SluiceMatcher* sluice_matcher_clone(const SluiceMatcher* matcher, SluiceOutput out);
void sluice_matcher_free(SluiceMatcher* matcher);
// ORs the allowed next tokens into the bitmask.
bool sluice_matcher_allow(SluiceMatcher* matcher, uint32_t* mask, size_t words, SluiceOutput out);
// Both return false for input that the grammar rejects. A matcher that has exceeded a limit accepts anything
// and reports the error from the next bitmask call, so that a failure is never mistaken for the grammar's
// end.
bool sluice_matcher_accept_token(SluiceMatcher* matcher, int32_t id);
bool sluice_matcher_accept_bytes(SluiceMatcher* matcher, SluiceBytes bytes);
bool sluice_matcher_may_end(SluiceMatcher* matcher);
bool sluice_matcher_must_end(const SluiceMatcher* matcher);
}
