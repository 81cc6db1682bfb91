#include "tiny_models.h"

#include <fmt/format.h>

#include <fstream>
#include <map>
#include <numeric>
#include <random>

#include "sluice/llm.h"
#include "text/byte_tokenizer.h"

namespace sluice {
namespace {

using Shapes = std::map<std::string, std::vector<int>>;

template <typename Number>
std::string bytes_of(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

void write(const std::filesystem::path& file, const std::string& bytes) {
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << bytes;
}

void write_weights(const std::filesystem::path& file, const Shapes& shapes, int seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> weight(-0.5, 0.5);
  std::vector<std::string> entries;
  std::string data;
  for (const auto& [name, shape] : shapes) {
    const size_t start = data.size();
    for (int left = std::reduce(shape.begin(), shape.end(), 1, std::multiplies()); left > 0; --left)
      data += bytes_of(weight(random) + (name.ends_with("norm.weight") ? 1 : 0));
    entries.push_back(fmt::format(R"("{}":{{"dtype":"F32","shape":[{}],"data_offsets":[{},{}]}})", name,
                                  fmt::join(shape, ","), start, data.size()));
  }
  const std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  write(file, bytes_of<uint64_t>(header.size()) + header + data);
}

EngineArgs args_for(const std::filesystem::path& folder) {
  set_log_level(LogLevel::kError);
  return {.model = {.model = folder},
          .cache = {.kv_cache_memory_bytes = 16 << 20},
          .device = {.device = "cpu", .threads = 2}};
}

void write_tokenizer(const std::filesystem::path& folder) {
  write(folder / "tokenizer.json",
        text::byte_tokenizer_json({"<|im_end|>", "<|im_start|>"},
                                  {"<think>", "</think>", "<tool_call>", "</tool_call>"}));
  write(folder / "tokenizer_config.json", R"({"eos_token": "<|im_end|>"})");
  write(folder / "chat_template.jinja",
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}");
}

}  // namespace

EngineArgs write_tiny_llama(const std::filesystem::path& folder, int seed) {
  Shapes shapes;
  for (const char* name :
       {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"})
    shapes[fmt::format("model.layers.0.{}_proj.weight", name)] = {kTinyWidth, kTinyWidth};
  for (const char* name : {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"})
    shapes[fmt::format("model.{}.weight", name)] = {kTinyWidth};
  shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = {kTinyVocabulary, kTinyWidth};
  write_weights(folder / "model.safetensors", shapes, seed);
  write(folder / "config.json",
        fmt::format(R"({{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": {0},
                        "intermediate_size": {0}, "num_hidden_layers": 1, "num_attention_heads": 2,
                        "vocab_size": {1}, "max_position_embeddings": {2}}})",
                    kTinyWidth, kTinyVocabulary, kTinyContext));
  write_tokenizer(folder);
  return args_for(folder);
}

void write_tiny_lora(const std::filesystem::path& folder) {
  const std::string module = "base_model.model.model.layers.0.mlp.down_proj";
  write_weights(folder / "adapter_model.safetensors",
                {{module + ".lora_A.weight", {4, kTinyWidth}}, {module + ".lora_B.weight", {kTinyWidth, 4}}},
                7);
  write(folder / "adapter_config.json",
        R"({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["down_proj"]})");
}

EngineArgs write_scripted_model(const std::filesystem::path& folder, const std::string& raw) {
  write_tokenizer(folder);
  write(folder / "script.jsonl", R"({"raw": )" + raw + "}");
  EngineArgs args = args_for(folder);
  args.chat = {.tool_call_parser = "hermes", .reasoning_parser = "qwen3"};
  args.observability.replay = folder / "script.jsonl";
  return args;
}

EngineArgs write_tiny_whisper(const std::filesystem::path& folder) {
  Shapes shapes = {{"model.encoder.conv1.weight", {kTinyWidth, 80, 3}},
                   {"model.encoder.conv1.bias", {kTinyWidth}},
                   {"model.encoder.conv2.weight", {kTinyWidth, kTinyWidth, 3}},
                   {"model.encoder.conv2.bias", {kTinyWidth}},
                   {"model.encoder.embed_positions.weight", {50, kTinyWidth}},
                   {"model.decoder.embed_positions.weight", {32, kTinyWidth}},
                   {"model.decoder.embed_tokens.weight", {312, kTinyWidth}}};
  const auto add_norm = [&](const std::string& name) {
    shapes[name + ".weight"] = shapes[name + ".bias"] = {kTinyWidth};
  };
  for (const std::string attention :
       {"encoder.layers.0.self_attn", "decoder.layers.0.self_attn", "decoder.layers.0.encoder_attn"}) {
    add_norm("model." + attention + "_layer_norm");
    for (const char* name : {"q", "k", "v", "out"})
      shapes[fmt::format("model.{}.{}_proj.weight", attention, name)] = {kTinyWidth, kTinyWidth};
  }
  for (const std::string half : {"model.encoder.", "model.decoder."}) {
    add_norm(half + "layer_norm");
    add_norm(half + "layers.0.final_layer_norm");
    shapes[half + "layers.0.fc1.weight"] = shapes[half + "layers.0.fc2.weight"] = {kTinyWidth, kTinyWidth};
  }
  write_weights(folder / "model.safetensors", shapes, 1);
  write(
      folder / "config.json",
      R"({"model_type": "whisper", "d_model": 32, "vocab_size": 312, "num_mel_bins": 80, "eos_token_id": 256,
            "max_source_positions": 50, "max_target_positions": 32, "activation_function": "gelu",
            "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32,
            "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32})");
  write(
      folder / "generation_config.json",
      R"({"decoder_start_token_id": 257, "no_timestamps_token_id": 260, "suppress_tokens": [256, 257, 258, 259]})");
  write(folder / "tokenizer.json", text::byte_tokenizer_json({"<|endoftext|>", "<|startoftranscript|>"}));
  return args_for(folder);
}

std::string noise_wav(double seconds) {
  constexpr uint32_t kRate = 16000;
  std::mt19937 random(1);
  std::string samples;
  for (int left = static_cast<int>(seconds * kRate); left > 0; --left)
    samples += bytes_of(static_cast<int16_t>(random()));
  return "RIFF" + bytes_of<uint32_t>(36 + samples.size()) + "WAVEfmt " + bytes_of<uint32_t>(16) +
         bytes_of<uint16_t>(1) + bytes_of<uint16_t>(1) + bytes_of(kRate) + bytes_of(2 * kRate) +
         bytes_of<uint16_t>(2) + bytes_of<uint16_t>(16) + "data" + bytes_of<uint32_t>(samples.size()) +
         samples;
}

}  // namespace sluice
