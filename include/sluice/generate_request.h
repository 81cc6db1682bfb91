// A request to generate text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <variant>
#include <vector>

#include "sluice/conversation.h"
#include "sluice/kv_transfer.h"
#include "sluice/sampling_params.h"

namespace sluice {

struct SourceFile {
  std::string name;
  std::string text;
};

struct TextInput {
  std::string text;
  bool add_special_tokens = true;
  // Fill-in-the-middle: the model writes what belongs between `text` and this.
  std::optional<std::string> suffix;
  std::vector<SourceFile> other_files;  // with `suffix`: context from the same repository
};

using Input = std::variant<Conversation, TextInput, std::vector<int32_t>>;

struct Truncation {
  int tokens = 0;  // 0 keeps the whole prompt; -1 keeps as much as fits
  bool keep_start = false;
};

// Choice `i` continues input `i / n`.
struct GenerateRequest {
  std::vector<Input> inputs;
  int n = 1;
  SamplingParams sampling;
  OutputFormat format;
  Truncation truncation;
  std::string adapter;  // a LoRA adapter's name, or empty
  std::string cache_salt;
  int priority = 0;
  std::optional<int> max_tool_calls;  // of hosted tools
  std::optional<int> stream_interval;
  bool wants_transcript = false;  // fills the Transcript of each prompt and choice
  // The choices are then the `n` best beams, best first, and come only when the search has ended.
  bool use_beam_search = false;
  float length_penalty = 1;  // as in BeamSearchParams
  KvTransferParams kv_transfer_params;
  std::optional<int> data_parallel_rank;  // unset: the engine that has its prefix, or the least to do
  // With one conversation: its prompt, rendered elsewhere. The conversation then only guides the reply.
  std::vector<int32_t> prompt_token_ids;
  bool finishes_with_token = false;  // a choice's last token comes in the output that has its Finished event
  // With one prompt of token ids: the images that its placeholder tokens stand for, in order, and the JSON
  // object that set their sizes.
  std::vector<Image> images;
  std::string mm_processor_kwargs;
};

}  // namespace sluice
