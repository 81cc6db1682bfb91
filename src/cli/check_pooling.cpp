// `sluice check` for embedding models, rerankers and classifiers.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/check.h"
#include "llm/async_llm.h"

namespace sluice::cli {
namespace {

// Each text answers the question beside it, and no other.
const std::vector<std::string> kQuestions = {"What is the capital of France?", "How is bread made?",
                                             "Why does the program crash?"};
const std::vector<std::string> kAnswers = {
    "Paris is the capital and the largest city of France.",
    "Bread is made by mixing flour, water and yeast, and baking the dough in an oven.",
    "The program crashes because it reads through a null pointer."};

// With a salt of its own, so that nothing comes from the prefix cache.
PoolingOutput pool(LLM& llm, const std::vector<std::string>& texts, std::string salt) {
  PoolingRequest request{.task = llm.impl().pooler().usual_task(), .cache_salt = std::move(salt)};
  for (const std::string& text : texts) request.inputs.push_back({TextInput{text}});
  return llm.pool(request);
}

Finding outputs(LLM& llm) {
  const PoolingOutput output = pool(llm, kAnswers, "outputs");
  const bool are_finite = std::ranges::all_of(output.values, [](const std::vector<float>& values) {
    return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
  });
  const bool differ = output.values[0] != output.values[1];
  return judge(are_finite && differ,
               fmt::format("{} wide; {}, and {} for other texts", output.width,
                           are_finite ? "finite" : "not finite", differ ? "different" : "the same"));
}

Finding retrieval(LLM& llm) {
  if (!llm.impl().pooler().supports(PoolingTask::kScore))
    return {Verdict::kSkipped, "the model does not score pairs of texts"};
  size_t right = 0;
  for (size_t i = 0; i < kQuestions.size(); ++i) {
    const std::vector<float> scores = llm.score(kQuestions[i], kAnswers);
    right += std::ranges::count_if(scores, [&](float score) { return !(score < scores[i]); }) == 1 ? 1 : 0;
  }
  return judge(right == kQuestions.size(),
               fmt::format("{} of {} questions rank their own answer first", right, kQuestions.size()));
}

Finding batching(LLM& llm) {
  const bool same = pool(llm, {kAnswers[1]}, "alone").values[0] == pool(llm, kAnswers, "together").values[1];
  return judge(same,
               fmt::format("a text's output alone and in a batch are {}", same ? "identical" : "different"));
}

Finding speed(LLM& llm) {
  constexpr int kTexts = 32;
  std::vector<std::string> texts(kTexts);
  for (int i = 0; i < kTexts; ++i) texts[i] = fmt::format("{}. {}", i, kAnswers[1]);
  const llm::Clock::time_point start = llm::Clock::now();
  const auto tokens = static_cast<double>(pool(llm, texts, "speed").prompt_tokens);
  return {Verdict::kPassed, fmt::format("{:.1f} tokens/s over {} tokens",
                                        tokens / llm::seconds(llm::Clock::now() - start), tokens)};
}

}  // namespace

std::vector<Check> pooling_checks(LLM& llm) {
  return {{"outputs", [&llm] { return outputs(llm); }},
          {"retrieval", [&llm] { return retrieval(llm); }},
          {"batching", [&llm] { return batching(llm); }},
          {"speed", [&llm] { return speed(llm); }}};
}

}  // namespace sluice::cli
