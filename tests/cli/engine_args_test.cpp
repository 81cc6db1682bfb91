#include "cli/engine_args.h"

#include <gtest/gtest.h>

#include "cli/commands.h"

namespace sluice::cli {
namespace {

EngineArgs args_of(const std::vector<std::string>& arguments) {
  const Command command = serve_command().command;
  Settings settings(command);
  settings.read_arguments(arguments);
  return engine_args(settings);
}

// Every field whose default is not empty, unset or false in either place.
auto defaults_of(const EngineArgs& args) {
  const auto& [model, cache, scheduler, device, parallel, speculative, chat, lora, multimodal, pooler,
               observability, kv_transfer] = args;
  return std::tuple(
      std::tuple(model.revision, model.tokenizer_revision, model.runner, model.convert, model.dtype,
                 model.max_model_len, model.generation_config, model.max_logprobs),
      std::tuple(cache.enable_prefix_caching, cache.kv_cache_dtype, cache.kv_cache_dir_max_bytes),
      std::tuple(scheduler.max_num_seqs, scheduler.max_num_batched_tokens, scheduler.max_num_queued_reqs,
                 scheduler.policy, scheduler.stream_interval),
      std::tuple(device.device, device.threads, parallel.tensor_parallel_size,
                 parallel.pipeline_parallel_size, parallel.distributed_timeout_seconds, speculative.method),
      std::tuple(chat.chat_template_content_format, chat.constrain_tool_calls, chat.close_runaway_reasoning,
                 chat.escape_control_tokens),
      std::tuple(multimodal.mm_processor_cache_gb, multimodal.max_audio_seconds));
}

TEST(EngineArgsFromFlags, TheDefaultsAreTheLibrarys) {
  EXPECT_EQ(defaults_of(args_of({"model"})), defaults_of({}));
}

TEST(EngineArgsFromFlags, VllmsOtherSpellingsBecomeOneValue) {
  const EngineArgs args = args_of({"model", "--runner", "draft", "--convert", "reward", "--dtype", "float",
                                   "-q", "None", "--hf-token", "true", "--kv-cache-dtype", "fp8_e5m2",
                                   "--device-ids", "1, 0", "--speculative-model", "[ngram]"});
  EXPECT_EQ(args.model.runner, ModelConfig::Runner::kGenerate);
  EXPECT_EQ(args.model.convert, ModelConfig::Convert::kEmbed);
  EXPECT_EQ(args.model.dtype, ModelConfig::Dtype::kFloat32);
  EXPECT_EQ(args.model.quantization, "");
  EXPECT_EQ(args.model.hf_token, "");
  EXPECT_EQ(args.cache.kv_cache_dtype, CacheConfig::Dtype::kFp8);
  EXPECT_EQ(args.device.device_ids, (std::vector<std::string>{"1", "0"}));
  EXPECT_EQ(args.speculative.method, SpeculativeConfig::Method::kNgram);
  EXPECT_EQ(args.speculative.model, "");
}

TEST(EngineArgsFromFlags, TheSpeculativeMethodsHaveVllmsNames) {
  using enum SpeculativeConfig::Method;
  const auto method = [](const char* config) { return args_of({"model", "-sc", config}).speculative.method; };
  EXPECT_EQ(method(R"({"method": "qwen3_next_mtp"})"), kMtp);
  EXPECT_EQ(method(R"({"method": "eagle3", "model": "head"})"), kEagle3);
  EXPECT_EQ(method(R"({"model": "small"})"), kDraftModel);
  EXPECT_EQ(method(R"({"method": "suffix"})"), kSuffix);
  EXPECT_EQ(method(R"({"method": "medusa", "model": "heads"})"), kAuto);
  EXPECT_EQ(args_of({"model", "--spec-method", "mtp", "--no-speculation"}).speculative.method, kNone);
}

}  // namespace
}  // namespace sluice::cli
