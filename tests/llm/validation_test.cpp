// What LLM refuses, and in which words.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "api/completions.h"
#include "sluice/llm.h"
#include "tiny_models.h"

namespace sluice {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// The field and the message.
std::pair<std::string, std::string> refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const RequestError& error) {
    return {error.field(), error.what()};
  }
  ADD_FAILURE() << "nothing was refused";
  return {};
}

void expect_refusal(const std::function<void()>& call, const std::string& words) {
  EXPECT_THAT(call, ThrowsMessage<RequestError>(HasSubstr(words)));
}

class Validation : public testing::Test {
 protected:
  TemporaryFolder folder;
  EngineArgs args = write_tiny_llama(folder.path());
};

TEST_F(Validation, ACallerGetsTheErrorsOfAnHttpClient) {
  const std::vector<std::pair<std::string, GenerateRequest>> cases = {
      {R"("temperature": -1)", {.sampling = {.temperature = -1}}},
      {R"("top_k": -2)", {.sampling = {.top_k = -2}}},
      {R"("top_p": 0)", {.sampling = {.top_p = 0}}},
      {R"("top_p": 1.5)", {.sampling = {.top_p = 1.5}}},
      {R"("min_p": 1.1)", {.sampling = {.min_p = 1.1}}},
      {R"("presence_penalty": 3)", {.sampling = {.presence_penalty = 3}}},
      {R"("frequency_penalty": -3)", {.sampling = {.frequency_penalty = -3}}},
      {R"("repetition_penalty": 0)", {.sampling = {.repetition_penalty = 0}}},
      {R"("stop": ["a", ""])", {.sampling = {.stop = {"a", ""}}}},
      {R"("min_tokens": -1)", {.sampling = {.min_tokens = -1}}},
      {R"("echo": true, "max_tokens": -1)", {.sampling = {.max_tokens = -1}}},
      {R"("logprobs": -2)", {.sampling = {.logprobs = -2}}},
      {R"("prompt_logprobs": -2)", {.sampling = {.prompt_logprobs = -2}}},
      {R"("repetition_detection": {"max_pattern_size": 4, "min_count": 1})",
       {.sampling = {.repetition = {4, 0, 1}}}},
      {R"("repetition_detection": {"max_pattern_size": 4, "min_pattern_size": 5})",
       {.sampling = {.repetition = {4, 5, 2}}}},
      {R"("n": 0)", {.n = 0}},
      {R"("n": 1025)", {.n = 1025}},
      {R"("truncate_prompt_tokens": -2)", {.truncation = {-2}}},
      {R"("stream_interval": 0)", {.stream_interval = 0}},
      {R"("cache_salt": ")" + std::string(1025, 's') + "\"", {.cache_salt = std::string(1025, 's')}},
  };
  LLM llm(args);
  for (const auto& entry : cases) {
    const api::json::value body = api::parse_json(R"({"prompt": "a", )" + entry.first + "}", "the body");
    GenerateRequest request = entry.second;
    request.inputs = {TextInput{"a"}};
    EXPECT_EQ(refusal([&] { llm.submit(request); }),
              refusal([&] { api::read_completion(api::Field(body), {}); }));
  }
}

TEST_F(Validation, ValuesThatJsonCannotSpellAreRefusedToo) {
  LLM llm(args);
  expect_refusal([&] { llm.generate({"a"}, {.temperature = NAN}); },
                 "temperature must be a number from 0 to 1000, but is nan");
  expect_refusal([&] { llm.generate({"a"}, {.logit_bias = {{1, INFINITY}}}); }, "logit_bias.1 must be");
  expect_refusal([&] { llm.generate({"a"}, {.logit_bias = {{-1, 1}}}); }, "logit_bias holds the token id -1");
  expect_refusal([&] { llm.generate({"a"}, {.stop_token_ids = {kTinyVocabulary}}); }, "token id 262");
  expect_refusal([&] { llm.submit({.inputs = {std::vector<int32_t>{-5}}}); }, "prompt holds the token id -5");
  expect_refusal([&] { llm.detokenize(std::vector<int32_t>{-5}); }, "token id -5");
  expect_refusal([&] { llm.generate({"\xFF"}); }, "prompt must be valid UTF-8");
  expect_refusal([&] { llm.submit({.inputs = {TextInput{"a"}}, .cache_salt = "\xFF"}); },
                 "cache_salt must be valid UTF-8");
  expect_refusal([&] { llm.submit({}); }, "inputs must be an array of at least one item");
  expect_refusal([&] { llm.submit({.inputs = {TextInput{"a"}}, .adapter = "x"}); },
                 "without enable_lora, but is \"x\"");
  expect_refusal([&] { llm.submit({.inputs = {TextInput{"a"}}, .format = {OutputFormat::Kind::kChoice}}); },
                 "format.choices");
  EXPECT_EQ(llm.generate({"a"}, {.top_k = -1, .repetition_penalty = 0.001, .max_tokens = 1}).size(), 1);
}

TEST_F(Validation, TheModelsLimitsHold) {
  LLM llm(args);
  expect_refusal([&] { llm.generate({""}); }, "the prompt is empty");
  expect_refusal([&] { llm.generate({"a"}, {.logprobs = 21}); }, "logprobs asks for 21");
  EXPECT_THAT(
      [&] { llm.generate({std::string(kTinyContext, 'a')}); },
      testing::Throws<RequestError>(testing::Property(&RequestError::kind, ErrorKind::kContextOverflow)));
  expect_refusal([&] { llm.embed({"a"}); }, "it is loaded for text generation");
  expect_refusal([&] { llm.transcribe({}); }, "cannot transcribe speech");
}

TEST_F(Validation, OfConversations) {
  LLM llm(args);
  const std::vector<Message> messages = {{.content = "See <1>."}};
  expect_refusal([&] { llm.chat({}); }, "messages must be an array of at least one item");
  expect_refusal([&] { llm.chat({{{.content = "\xC3"}}}); }, "messages[0].content must be valid UTF-8");
  expect_refusal([&] { llm.chat({messages, {{}}}); }, "tools[0].name must be a name");
  expect_refusal([&] { llm.chat({messages, {{.name = "f", .parameters = "{"}}}); },
                 "tools[0].parameters must be a JSON object");
  expect_refusal([&] { llm.chat({.messages = messages, .thinking = {.token_budget = -3}}); },
                 "token_budget must be at least 0");
  expect_refusal([&] { llm.chat({.messages = messages, .continue_final_message = true}); },
                 "add_generation_prompt must be false");
  expect_refusal([&] { llm.chat({.messages = messages, .images = {{"", "data:,"}}}); }, "images[0].marker");
  expect_refusal([&] { llm.chat({.messages = messages, .images = {{"<1>", "data:,"}}}); }, "reads text only");
}

TEST_F(Validation, OfPoolingRequests) {
  args.model.runner = ModelConfig::Runner::kPooling;
  LLM llm(args);
  const PoolingInput input{TextInput{"a"}};
  expect_refusal([&] { llm.pool({}); }, "inputs must be an array of at least one item");
  expect_refusal([&] { llm.embed({"a", ""}); }, "texts[1] is empty");
  expect_refusal([&] { llm.pool({.inputs = {input}, .dimensions = 0}); },
                 "dimensions must be at least 1, but is 0");
  expect_refusal([&] { llm.pool({.inputs = {input}, .queries = {input}}); }, "queries must be empty");
  expect_refusal([&] { llm.pool({PoolingTask::kScore, {input}}); }, "queries must be one text");
  expect_refusal([&] { llm.pool({PoolingTask::kClassify, {input}}); }, "such as embed, but is classify");
  expect_refusal([&] { llm.generate({"a"}); }, "it is loaded for pooling");
}

TEST_F(Validation, OfTranscriptionRequests) {
  LLM llm(write_tiny_whisper(folder.path() / "whisper"));
  const std::string wav = noise_wav(0.1);
  EXPECT_EQ(refusal([&] { llm.transcribe({.file = "no audio"}); }).first, "file");
  expect_refusal([&] { llm.transcribe({.file = wav, .language = "de"}); }, "language must be one of en");
  expect_refusal([&] { llm.transcribe({.file = wav, .sampling = {.temperature = 3}}); },
                 "from 0 to 2, but is 3");
  expect_refusal([&] { llm.transcribe({.file = wav, .sampling = {.stop = {"a"}}}); },
                 "stop must be left at its default");
}

TEST_F(Validation, OfEngineArgs) {
  using Change = std::function<void(EngineArgs&)>;
  const std::vector<std::pair<Change, std::string>> cases = {
      {[](EngineArgs& a) { a.model.model = ""; }, "model.model must be a hub id"},
      {[](EngineArgs& a) { a.model.max_model_len = 0; }, "model.max_model_len must be at least 1, but is 0"},
      {[](EngineArgs& a) { a.model.max_model_len = 2000; }, "is 2000, but the model was made for 1024"},
      {[](EngineArgs& a) { a.model.hf_overrides = "[]"; }, "model.hf_overrides must be a JSON object"},
      {[](EngineArgs& a) { a.model.override_generation_config.top_p = 2; },
       "override_generation_config.top_p"},
      {[](EngineArgs& a) { a.cache.gpu_memory_utilization = NAN; }, "cache.gpu_memory_utilization"},
      {[](EngineArgs& a) { a.cache.kv_cache_memory_bytes = -1; },
       "cache.kv_cache_memory_bytes must be at least 1"},
      {[](EngineArgs& a) { a.scheduler.max_num_seqs = 0; }, "scheduler.max_num_seqs must be at least 1"},
      {[](EngineArgs& a) { a.device.threads = -1; }, "device.threads must be at least 0, but is -1"},
      {[](EngineArgs& a) { a.parallel.tensor_parallel_size = 0; }, "parallel.tensor_parallel_size"},
      {[](EngineArgs& a) { a.speculative.model = "draft"; }, "speculative.model must be empty unless"},
      {[](EngineArgs& a) { a.chat.tool_call_parser = "klingon"; }, "but is \"klingon\""},
      {[](EngineArgs& a) { a.multimodal.mm_processor_cache_gb = -1; }, "multimodal.mm_processor_cache_gb"},
      {[](EngineArgs& a) { a.pooler.dimensions = 0; }, "pooler.dimensions must be at least 1"},
  };
  for (const auto& [change, words] : cases) {
    EngineArgs changed = args;
    change(changed);
    EXPECT_THAT([&] { const LLM llm(changed); }, ThrowsMessage<ConfigError>(HasSubstr(words)));
  }
}

}  // namespace
}  // namespace sluice
