// LLM, as a user of the library calls it.
#include "sluice/llm.h"

#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "tiny_models.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

const SamplingParams kSeeded{.seed = 5, .ignore_eos = true, .max_tokens = 12, .logprobs = 2};

std::vector<std::pair<int32_t, float>> bits(const CompletionOutput& output) {
  std::vector<std::pair<int32_t, float>> all;
  all.reserve(output.logprobs.size());
  for (const ScoredPosition& position : output.logprobs)
    all.emplace_back(position.chosen.token, position.chosen.logprob);
  EXPECT_FALSE(all.empty());
  return all;
}

auto bits_of_hello(LLM& llm) { return bits(llm.generate({"Hello"}, kSeeded).front()); }

class Library : public testing::Test {
 protected:
  TemporaryFolder folder;
  EngineArgs args = write_tiny_llama(folder.path());
};

TEST_F(Library, GenerateGivesWholeOutputsInOrder) {
  LLM llm(args);
  SamplingParams sampling = kSeeded;
  sampling.prompt_logprobs = 0;
  const std::vector<CompletionOutput> outputs = llm.generate({"ab", "cde"}, sampling);
  ASSERT_EQ(outputs.size(), 2);
  EXPECT_THAT(outputs[0].prompt_token_ids, ElementsAre('a', 'b'));
  EXPECT_THAT(outputs[1].prompt_token_ids, ElementsAre('c', 'd', 'e'));
  EXPECT_EQ(outputs[1].prompt_logprobs.size(), 3);
  for (const CompletionOutput& output : outputs) {
    EXPECT_EQ(output.finish_reason, FinishReason::kLength);
    EXPECT_FALSE(output.text.empty());
    ASSERT_EQ(output.token_ids.size(), 12);
    ASSERT_EQ(output.logprobs.size(), 12);
    EXPECT_EQ(output.logprobs.back().chosen.token, output.token_ids.back());
    EXPECT_EQ(output.logprobs.back().top.size(), 2);
  }
  EXPECT_TRUE(llm.generate(std::vector<std::string>()).empty());
}

TEST_F(Library, BeamSearchRanksBeamsByTheirLogprobs) {
  LLM llm(args);
  const auto beams = llm.beam_search({"ab", "cde"}, {.beam_width = 3, .max_tokens = 4, .ignore_eos = true});
  ASSERT_EQ(beams.size(), 2);
  ASSERT_EQ(beams[1].size(), 3);
  EXPECT_THAT(beams[1][0].prompt_token_ids, ElementsAre('c', 'd', 'e'));
  EXPECT_GT(beams[1][0].cumulative_logprob, beams[1][1].cumulative_logprob);
  EXPECT_GT(beams[1][1].cumulative_logprob, beams[1][2].cumulative_logprob);

  const SamplingParams greedy{.temperature = 0, .ignore_eos = true, .max_tokens = 4, .logprobs = 0};
  EXPECT_EQ(bits(llm.beam_search({"ab"}, {.beam_width = 1, .max_tokens = 4, .ignore_eos = true})[0][0]),
            bits(llm.generate({"ab"}, greedy).front()));
  EXPECT_THROW(llm.beam_search({"ab"}, {.beam_width = 0}), RequestError);
}

TEST_F(Library, TheSameRequestGivesTheSameBitsCachedOrBatched) {
  LLM llm(args);
  const std::string prompt(100, 'x');
  const CompletionOutput cold = llm.generate({prompt}, kSeeded).front();
  const CompletionOutput warm = llm.generate({"other", prompt}, kSeeded).back();
  EXPECT_EQ(cold.num_cached_tokens, 0);
  EXPECT_GT(warm.num_cached_tokens, 0);
  EXPECT_EQ(bits(cold), bits(warm));
}

TEST_F(Library, AnOutputLongerThanTheStreamsBufferEnds) {
  LLM llm(args);
  EXPECT_EQ(llm.generate({"a"}, {.ignore_eos = true}).front().token_ids.size(), kTinyContext - 1);
}

TEST_F(Library, MorePromptsThanTheQueueHoldsAreAllAnswered) {
  args.scheduler.max_num_queued_reqs = 2;
  LLM llm(args);
  const std::vector<CompletionOutput> outputs = llm.generate({"a", "b", "c", "d", "e"}, kSeeded);
  ASSERT_EQ(outputs.size(), 5);
  EXPECT_THAT(outputs[4].prompt_token_ids, ElementsAre('e'));
}

TEST_F(Library, ARequestMayHaveSeveralChoicesAFormatAndAStop) {
  LLM llm(args);
  GenerateRequest request{.inputs = {TextInput{"a"}, std::vector<int32_t>{7, 8}},
                          .n = 2,
                          .format = {.kind = OutputFormat::Kind::kChoice, .choices = {"yes, sir"}}};
  const std::vector<CompletionOutput> outputs = llm.generate(request);
  ASSERT_EQ(outputs.size(), 4);
  EXPECT_THAT(outputs[1].prompt_token_ids, ElementsAre('a'));
  EXPECT_THAT(outputs[2].prompt_token_ids, ElementsAre(7, 8));
  for (const CompletionOutput& output : outputs) EXPECT_EQ(output.text, "yes, sir");

  const CompletionOutput stopped = llm.generate({"a"}, {.logit_bias = {{'z', 1e9}}, .stop = {"zzz"}}).front();
  EXPECT_EQ(stopped.finish_reason, FinishReason::kStop);
  EXPECT_EQ(std::get<std::string>(stopped.stop_reason), "zzz");
}

TEST_F(Library, AStreamJoinsToTheWholeOutput) {
  LLM llm(args);
  const GenerateRequest request{.inputs = {TextInput{"Hello"}}, .sampling = kSeeded};
  const std::unique_ptr<RequestStream> stream = llm.submit(request);
  std::vector<int32_t> tokens;
  std::string text;
  while (!stream->finished()) {
    for (const RequestOutput& output : stream->next()) {
      tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
      for (const Event& event : output.events) {
        if (const auto* delta = std::get_if<TextDelta>(&event)) text += delta->text;
      }
    }
  }
  EXPECT_TRUE(stream->next().empty());
  const CompletionOutput whole = llm.generate(request).front();
  EXPECT_EQ(tokens, whole.token_ids);
  EXPECT_EQ(text, whole.text);
}

TEST_F(Library, AnUnreadStreamHoldsItsPlaceUntilItIsDestroyed) {
  args.scheduler.max_num_queued_reqs = 1;
  LLM llm(args);
  std::unique_ptr<RequestStream> stream =
      llm.submit({.inputs = {TextInput{"a"}}, .sampling = {.ignore_eos = true}});
  const auto is_full = [&] {
    try {
      bits_of_hello(llm);
      return false;
    } catch (const RequestError& error) {
      return error.kind() == ErrorKind::kOverloaded;
    }
  };
  EXPECT_TRUE(is_full());
  stream.reset();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (is_full()) ASSERT_LT(std::chrono::steady_clock::now(), deadline);
}

TEST_F(Library, ChatAppliesTheTemplate) {
  LLM llm(args);
  const Conversation conversation{.messages = {{.content = "Hi"}}};
  const CompletionOutput output = llm.chat(conversation, kSeeded);
  EXPECT_EQ(output.prompt_token_ids, llm.tokenize(conversation));
  EXPECT_THAT(llm.detokenize(output.prompt_token_ids), testing::StartsWith("<|im_start|>user\nHi<|im_end|>"));
  EXPECT_EQ(llm.max_model_len(), kTinyContext);
}

TEST_F(Library, ChatSeparatesReasoningTextAndToolCalls) {
  LLM llm(write_scripted_model(
      folder.path(),
      R"("<think>Hm.</think>Looking.<tool_call>\n{\"name\": \"tides\", \"arguments\": {\"days\": 2}}\n</tool_call>")"));
  const Conversation conversation{.messages = {{.content = "Tides?"}}, .tools = {{.name = "tides"}}};
  const CompletionOutput output = llm.chat(conversation);
  EXPECT_EQ(output.reasoning, "Hm.");
  EXPECT_EQ(output.text, "Looking.");
  EXPECT_EQ(output.finish_reason, FinishReason::kToolCalls);
  ASSERT_EQ(output.tool_calls.size(), 1);
  EXPECT_EQ(output.tool_calls[0].name, "tides");
  EXPECT_THAT(output.tool_calls[0].arguments, testing::MatchesRegex(R"(\{"days": ?2\})"));

  const CompletionOutput cut =
      llm.chat(conversation, {.max_tokens = static_cast<int>(output.token_ids.size()) - 9});
  EXPECT_EQ(cut.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(cut.tool_calls.empty());
}

TEST_F(Library, SpeculationChangesNoBit) {
  args.speculative.method = SpeculativeConfig::Method::kNone;
  LLM plain(args);
  const TemporaryFolder other;
  args.speculative = {.method = SpeculativeConfig::Method::kDraftModel,
                      .model = write_tiny_llama(other.path(), 2).model.model};
  LLM drafting(args);
  EXPECT_EQ(bits_of_hello(drafting), bits_of_hello(plain));
}

TEST_F(Library, ARequestMayNameAnAdapter) {
  LLM plain(args);
  write_tiny_lora(folder.path() / "lora");
  args.lora.lora_modules = {{"tuned", folder.path() / "lora"}};
  LLM llm(args);
  GenerateRequest request{.inputs = {TextInput{"Hello"}}, .sampling = kSeeded, .adapter = "tuned"};
  EXPECT_NE(bits(llm.generate(request).front()), bits_of_hello(plain));
  EXPECT_EQ(bits_of_hello(llm), bits_of_hello(plain));
  request.adapter = "absent";
  EXPECT_THAT([&] { llm.generate(request); }, ThrowsMessage<RequestError>(HasSubstr("\"absent\"")));
}

TEST_F(Library, SeveralModelsRunAtOnceAndOutliveEachOther) {
  const TemporaryFolder other;
  std::optional<LLM> first(args);
  LLM second(write_tiny_llama(other.path(), 2));
  const auto first_alone = bits_of_hello(*first);
  const auto second_alone = bits_of_hello(second);
  EXPECT_NE(first_alone, second_alone);
  const auto repeat = [](LLM& llm, const auto& expected) {
    return std::async(std::launch::async, [&] {
      for (int round = 0; round < 20; ++round) EXPECT_EQ(bits_of_hello(llm), expected);
    });
  };
  {
    const std::array running = {repeat(*first, first_alone), repeat(*first, first_alone),
                                repeat(second, second_alone)};
  }
  first.reset();
  LLM moved = std::move(second);
  EXPECT_EQ(bits_of_hello(moved), second_alone);
}

TEST_F(Library, AllModelsShareOnePoolOfThreads) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  args.device.threads = 24;
  const auto before = threads();
  const LLM first(args);
  const auto with_one = threads();
  args.model.convert = ModelConfig::Convert::kEmbed;
  const LLM second(args);
  EXPECT_GE(with_one - before, 23);
  EXPECT_LT(threads() - with_one, 12);
}

TEST_F(Library, EmbedsAndScores) {
  args.model.convert = ModelConfig::Convert::kEmbed;
  args.scheduler.max_num_queued_reqs = 2;
  LLM llm(args);
  const std::vector<std::vector<float>> vectors = llm.embed({"tide", "moon", "tide"});
  ASSERT_EQ(vectors.size(), 3);
  ASSERT_EQ(vectors[0].size(), kTinyWidth);
  EXPECT_EQ(vectors[0], vectors[2]);
  const float cosine = std::inner_product(vectors[0].begin(), vectors[0].end(), vectors[1].begin(), 0.0F);
  EXPECT_LT(cosine, 0.99);
  EXPECT_THAT(llm.score("tide", {"moon", "tide"}),
              ElementsAre(testing::FloatNear(cosine, 1e-5), testing::FloatNear(1, 1e-5)));

  const PoolingOutput tokens =
      llm.pool({.task = PoolingTask::kTokenEmbed, .inputs = {{TextInput{"abc"}}}, .dimensions = 4});
  EXPECT_EQ(tokens.values.at(0).size(), 3 * 4);
}

TEST_F(Library, Transcribes) {
  LLM llm(write_tiny_whisper(folder.path() / "whisper"));
  const std::string wav = noise_wav(0.5);
  TranscriptionRequest request{.file = wav, .sampling = {.max_tokens = 6}};
  const TranscriptionOutput greedy = llm.transcribe(request);
  EXPECT_EQ(greedy.language, "en");
  EXPECT_EQ(greedy.seconds, 0.5);
  EXPECT_EQ(greedy.output_tokens, 6);
  EXPECT_TRUE(greedy.truncated);
  ASSERT_EQ(greedy.segments.size(), 1);
  EXPECT_EQ(greedy.text, greedy.segments[0].text);
  EXPECT_EQ(llm.transcribe(request).segments.at(0).tokens, greedy.segments[0].tokens);

  request.sampling = {.temperature = 2, .seed = 3, .max_tokens = 6};
  const std::vector<int32_t> sampled = llm.transcribe(request).segments.at(0).tokens;
  EXPECT_NE(sampled, greedy.segments[0].tokens);
  EXPECT_EQ(llm.transcribe(request).segments.at(0).tokens, sampled);
}

}  // namespace
}  // namespace sluice
