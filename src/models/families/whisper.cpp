// Whisper. Each decoder layer has one KV cache: the cross-attention entries, then the self-attention ones.
#include <algorithm>
#include <cmath>

#include "models/builder.h"
#include "models/folder.h"
#include "models/folder_weights.h"
#include "models/speech.h"

namespace sluice::models {
namespace {

using AttentionMask = op::MaskedAttention::AttentionMask;

constexpr int kKernelSize = 3;
// The receptive field of conv1 and conv2 together, in mel frames.
constexpr int kReceptiveField = 5;
constexpr int kMaxPositions = 1 << 12;
constexpr int kMaxLayers = 1 << 8;

class Whisper {
 public:
  Whisper(Builder& builder, const SpeechRules& rules)
      : b_(builder),
        config_(builder.config),
        rules_(rules),
        width_(config_.size("d_model")),
        activation_(builder.activation("activation_function")),
        heads_(builder.mha_heads("decoder_attention_heads", width_)) {}

  void build() {
    const Value encoder_output = encoder();
    std::vector<int> caches(config_.integer("decoder_layers", 1, kMaxLayers));
    for (int i = 0; i < std::ssize(caches); ++i) {
      const std::string prefix = "decoder." + layer_prefix(i) + "encoder_attn.";
      const Value keys = b_.linear(encoder_output, prefix + "k_proj", width_);
      caches[i] = b_.write_kv_cache(keys, b_.linear(encoder_output, prefix + "v_proj", width_), heads_, 0);
    }
    b_.graph.end_encoder();

    Value x = b_.embed("decoder.embed_tokens", width_);
    if (config_.flag("scale_embedding")) x = b_.scale(x, std::sqrt(width_));
    x = b_.add(x, positions("decoder.", rules_.audio_rows, rules_.text_tokens));
    for (int i = 0; i < std::ssize(caches); ++i)
      x = decoder_layer(x, "decoder." + layer_prefix(i), caches[i]);
    b_.lm_head(norm(x, "decoder.layer_norm"));
  }

 private:
  static float scale_of(const AttentionHeads& heads) {
    return 1 / std::sqrt(static_cast<float>(heads.head_dim));
  }

  Value norm(Value x, const std::string& module) { return b_.layer_norm(x, module, 1e-5); }

  // The table has `count` rows, for the positions from `first` on.
  Value positions(const std::string& part, int first, int count) {
    std::vector<int> rows = index_range(-first, rules_.audio_rows + rules_.text_tokens);
    for (int& row : rows) row = std::clamp(row, 0, count - 1);
    const MatrixPtr table = b_.weights.unpermuted_matrix(part + "embed_positions", {count, width_});
    return b_.graph.add(op::Embed{select_rows(table, std::move(rows)), true});
  }

  // `count` kernel positions of a Conv1d, from `first`, as a linear layer over concatenated frames.
  LinearWeights conv_as_linear(const std::string& module, int channels, int first, int count) const {
    const std::vector<float> stored = b_.weights.floats(module + ".weight", {width_, channels, kKernelSize});
    std::vector<float> weights;
    for (size_t output = 0; output < static_cast<size_t>(width_); ++output) {
      for (int tap = first; tap < first + count; ++tap) {
        for (int channel = 0; channel < channels; ++channel)
          weights.push_back(stored[(output * channels + channel) * kKernelSize + tap]);
      }
    }
    return {{float_matrix(width_, count * channels, std::move(weights)),
             first == 0 ? b_.weights.floats(module + ".bias", {width_}) : std::vector<float>()}};
  }

  Value convolutions() {
    const int bands = rules_.bands;
    const LinearWeights first = conv_as_linear("encoder.conv1", bands, 0, kKernelSize);
    Value sum;
    for (int tap = 0; tap < kKernelSize; ++tap) {
      Value x = b_.apply(first, b_.graph.add(op::InputEmbeds{tap * bands, kKernelSize * bands}));
      x = b_.activate(Activation::kGeluErf, x);
      if (tap == 0)
        x = b_.glu(Activation::kRelu, b_.graph.add(op::InputEmbeds{kReceptiveField * bands, 1}), x);
      x = b_.apply(conv_as_linear("encoder.conv2", width_, tap, 1), x);
      sum = tap == 0 ? x : b_.add(sum, x);
    }
    return b_.activate(Activation::kGeluErf, sum);
  }

  std::array<Value, 3> project(Value x, const std::string& layer) {
    x = norm(x, layer + "self_attn_layer_norm");
    return {b_.linear(x, layer + "self_attn.q_proj", width_),
            b_.linear(x, layer + "self_attn.k_proj", width_),
            b_.linear(x, layer + "self_attn.v_proj", width_)};
  }

  Value add_mlp(Value x, const std::string& layer, int intermediate_size) {
    const Value intermediate =
        b_.linear(norm(x, layer + "final_layer_norm"), layer + "fc1", intermediate_size);
    return b_.add(x, b_.linear(b_.activate(activation_, intermediate), layer + "fc2", width_));
  }

  Value encoder() {
    const AttentionHeads heads = b_.mha_heads("encoder_attention_heads", width_);
    Value x = convolutions();
    x = b_.add(x, positions("encoder.", 0, rules_.audio_rows));
    for (int i = 0; i < config_.integer("encoder_layers", 1, kMaxLayers); ++i) {
      const std::string layer = "encoder." + layer_prefix(i);
      const auto [queries, keys, values] = project(x, layer);
      const Value attn_output = b_.encoder_attention(queries, keys, values, heads, scale_of(heads));
      x = b_.add(x, b_.linear(attn_output, layer + "self_attn.out_proj", width_));
      x = add_mlp(x, layer, config_.size("encoder_ffn_dim"));
    }
    return norm(x, "encoder.layer_norm");
  }

  Value decoder_layer(Value x, const std::string& layer, int cache) {
    const auto attend = [&](Value queries, AttentionMask mask, const std::string& module) {
      const Value attn_output = b_.graph.add(op::MaskedAttention{{cache, scale_of(heads_)}, mask}, {queries});
      return b_.linear(attn_output, layer + module + ".out_proj", width_);
    };
    const auto [queries, keys, values] = project(x, layer);
    b_.graph.add(op::KvWrite{cache}, {keys, values});
    x = b_.add(x, attend(queries, AttentionMask::kDecoderSelfAttention, "self_attn"));
    const Value cross_queries =
        b_.linear(norm(x, layer + "encoder_attn_layer_norm"), layer + "encoder_attn.q_proj", width_);
    x = b_.add(x, attend(cross_queries, AttentionMask::kCrossAttention, "encoder_attn"));
    return add_mlp(x, layer, config_.size("decoder_ffn_dim"));
  }

  Builder& b_;
  const Config& config_;
  const SpeechRules& rules_;
  int width_;
  Activation activation_;
  AttentionHeads heads_;  // the decoder's
};

SpeechRules read_rules(const Config& config, const Config& generation) {
  const int last = config.size("vocab_size") - 1;
  const auto tokens = [&](std::string_view key) {
    std::vector<Token> list;
    for (const double token : generation.numbers(key)) {
      if (!(token >= 0 && token <= last)) generation.refuse(key, "a list of the model's tokens");
      list.push_back(static_cast<Token>(token));
    }
    return list;
  };
  SpeechRules rules{.bands = config.integer("num_mel_bins", 1, 256),
                    .audio_rows = config.integer("max_source_positions", 2, kMaxPositions),
                    .text_tokens = config.integer("max_target_positions", 16, kMaxPositions),
                    .end = config.integer("eos_token_id", 0, last),
                    .start = generation.integer("decoder_start_token_id", 0, last),
                    .no_timestamps = generation.integer("no_timestamps_token_id", 2, last - 1),
                    .suppressed = tokens("suppress_tokens"),
                    .suppressed_first = tokens("begin_suppress_tokens"),
                    .latest_first_time = generation.size("max_initial_timestamp_index", kMaxPositions)};
  rules.earlier_text = generation.has("prev_sot_token_id") ? generation.integer("prev_sot_token_id", 0, last)
                                                           : rules.no_speech() - 1;
  if (!generation.flag("is_multilingual", generation.has("lang_to_id"))) return rules;
  rules.transcribe = generation.child("task_to_id").integer("transcribe", 0, last);
  rules.translate = generation.child("task_to_id").integer("translate", 0, last);
  const Config languages = generation.child("lang_to_id");
  for (const std::string& key : languages.keys()) {
    std::string code = key;
    std::erase_if(code, [](char sign) { return sign == '<' || sign == '|' || sign == '>'; });
    rules.languages[code] = languages.integer(key, 0, last);
  }
  return rules;
}

}  // namespace

// Each position gets the five mel frames of its receptive field, then a mask that is 0 where conv2's first
// input is padding.
InputEmbeds SpeechRules::window(std::span<const float> frames) const {
  const int width = kReceptiveField * bands + 1;
  auto values = std::make_shared<std::vector<float>>(static_cast<size_t>(audio_rows) * width);
  for (int row = 0; row < audio_rows; ++row) {
    float* out = values->data() + static_cast<size_t>(row) * width;
    const int64_t first = int64_t{row * kFramesPerRow - kReceptiveField / 2} * bands;
    const int64_t end = std::min<int64_t>(first + kReceptiveField * bands, std::ssize(frames));
    for (int64_t at = std::max<int64_t>(first, 0); at < end; ++at) out[at - first] = frames[at];
    out[width - 1] = row > 0 ? 1 : 0;
  }
  return {.rows = audio_rows, .width = width, .values = std::move(values), .bidirectional = true};
}

SpeechModel load_speech(const std::filesystem::path& folder, const LoadOptions& options) {
  auto [root, config] = read_folder_config(folder, options);
  config.set_flag("tie_word_embeddings", true);
  const std::optional<Config> generation = read_config(folder / "generation_config.json");
  if (!generation) {
    throw std::runtime_error(folder.string() +
                             " has no generation_config.json; copy it from the Whisper that it was made of");
  }
  const SpeechRules rules = read_rules(config, *generation);
  const FolderWeights files(folder, root, options);
  const auto weights = files.part("model.");
  Builder builder(config, *weights, 0);
  with_config_errors(config, [&] { Whisper(builder, rules).build(); });
  return {{std::move(builder.graph),
           "whisper",
           rules.audio_rows + rules.text_tokens,
           {},
           files.quantization.method},
          rules};
}

}  // namespace sluice::models
