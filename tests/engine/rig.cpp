#include "engine/rig.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace sluice::engine {
namespace {

// Ends a sequence at a stop token, as the chat layer's guide does. `inner` may be null.
class StopGuide final : public Guide {
 public:
  StopGuide(std::vector<Token> stop_tokens, std::shared_ptr<Guide> inner)
      : stop_tokens_(std::move(stop_tokens)), inner_(std::move(inner)) {}

  bool mask(std::span<uint32_t> allowed) override { return inner_ && inner_->mask(allowed); }
  Verdict accept(Token token) override {
    if (inner_) inner_->accept(token);
    return std::ranges::count(stop_tokens_, token) > 0 ? Verdict::kStop : Verdict::kGoOn;
  }

 private:
  std::vector<Token> stop_tokens_;
  std::shared_ptr<Guide> inner_;
};

}  // namespace

void PrintTo(const Family& family, std::ostream* out) { *out << family.name; }

std::vector<Family> families() {
  const CacheLayout everything = sized_layout({{7, 264}, {0, 256}, {70, 400}}, 312);
  CacheLayout separate = everything;
  separate.can_share = false;
  return {{"Full", fake_layout({0}, false)},
          {"FullAndWindow", sized_layout({{0, 256}, {40, 600}}, 0)},
          {"WindowOnly", fake_layout({64}, false)},
          {"FullAndRecurrent", sized_layout({{0, 256}}, 680)},
          {"RecurrentOnly", fake_layout({}, true)},
          {"Everything", everything},
          {"SeparatePools", separate}};
}

INSTANTIATE_TEST_SUITE_P(, EveryFamily, testing::ValuesIn(families()), testing::PrintToStringParamName());

std::vector<Token> random_tokens(int count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % kFakeVocab);
  return tokens;
}

std::vector<Token> operator+(std::vector<Token> head, const std::vector<Token>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

Request make_request(std::vector<Token> prompt, int max_tokens, uint64_t seed) {
  return {.prompt = std::move(prompt), .sampling = {.seed = seed, .max_tokens = max_tokens, .logprobs = 0}};
}

void Reply::on_prompt(int cached, std::vector<PositionLogprobs> scores) {
  EXPECT_EQ(cached_tokens, -1);
  cached_tokens = cached;
  for (const PositionLogprobs& score : scores) prompt_logprobs.push_back(score.chosen.logprob);
}

bool Reply::on_token(Token token, std::optional<PositionLogprobs> scores) {
  EXPECT_TRUE(cached_tokens >= 0 && !outcome);
  tokens.push_back(token);
  if (scores) logprobs.push_back(scores->chosen.logprob);
  return is_reading;
}

void Reply::on_finish(const Outcome& result) {
  EXPECT_FALSE(outcome);
  outcome = result;
}

bool ForcingGuide::mask(std::span<uint32_t> allowed) {
  EXPECT_EQ(masks_++, accepted_);
  const bool is_forcing = accepted_ % period_ >= period_ - run_;
  std::ranges::fill(allowed, is_forcing ? 0 : 0xaaaaaaaa);
  allowed[0] |= 1 << 7;
  return true;
}

Verdict ForcingGuide::accept(int32_t token) {
  EXPECT_EQ(masks_, ++accepted_);
  EXPECT_EQ(token % 2, 1);
  return Verdict::kGoOn;
}

Reply expected_reply(const CacheLayout& layout, const Request& request) {
  const SamplingParams& params = request.sampling;
  const int length = static_cast<int>(request.prompt.size()) + *params.max_tokens;
  std::vector<BlockId> table(blocks_for(length));
  std::iota(table.begin(), table.end(), 0);
  FakeModelRunner runner(layout, {1, 1, 1, length, std::vector(layout.groups.size(), blocks_for(length)), 1});
  StepInput batch{{0}, {{0, 1, 0, std::vector(layout.groups.size(), table)}}, {}};

  Sampler sampler;
  TokenHistory history(params, request.prompt);
  Reply reply;
  std::vector<Token> tokens = request.prompt;
  for (int next = 1; next < length; ++next) {
    const bool is_prompt = next < std::ssize(request.prompt);
    batch.tokens[0] = tokens[next - 1];
    batch.sequences[0].position = next - 1;
    batch.logit_rows.resize(!is_prompt || params.prompt_logprobs ? 1 : 0);
    const std::span<float> logits = runner.execute(batch);
    if (is_prompt) {
      if (!logits.empty())
        reply.prompt_logprobs.push_back(sampler.logprobs(logits, tokens[next], 0).chosen.logprob);
      continue;
    }
    std::vector<uint32_t> mask(request.guide ? (kFakeVocab + 31) / 32 : 0);
    if (request.guide) request.guide->mask(mask);
    const Sample sample = sampler.sample(logits, params, history, mask, next);
    if (request.guide) request.guide->accept(sample.token);
    history.add(sample.token);
    tokens.push_back(sample.token);
    reply.tokens.push_back(sample.token);
    if (sample.logprobs) reply.logprobs.push_back(sample.logprobs->chosen.logprob);
    if (std::ranges::count(params.stop_token_ids, sample.token) > 0) break;
  }
  return reply;
}

Options Rig::options() { return {.max_model_len = 1024, .max_num_batched_tokens = 128, .hints = kHints}; }

Rig::Rig(const CacheLayout& layout, const Options& options, size_t cache_bytes,
         std::unique_ptr<FakeModelRunner> draft_model)
    : runner(layout, plan_limits(layout, options, cache_bytes)),
      draft(std::move(draft_model)),
      core(options.async_scheduling ? static_cast<ModelRunner&>(async_runner) : runner, options, draft.get(),
           [this] { return now; }) {}

std::shared_ptr<Reply> Rig::submit(Request request, std::shared_ptr<Reply> reply) {
  if (!request.sampling.stop_token_ids.empty())
    request.guide = std::make_shared<StopGuide>(request.sampling.stop_token_ids, request.guide);
  reply->id = ++last_id_;
  request.listener = reply;
  core.add(std::make_unique<Sequence>(reply->id, std::move(request), kFakeVocab, runner.limits().max_context,
                                      now));
  return reply;
}

bool Rig::step() {
  const bool did_work = core.step();
  core.notify_finished();
  core.submit_writes();
  core.audit();
  return (waits_for_jobs && core.wait_for_jobs()) || did_work;
}

void Rig::drain() {
  for (int steps = 0; core.wait_for_masks(), step(); ++steps)
    ASSERT_LT(steps, 100'000) << "the engine is going round in circles";
}

Reply Rig::complete(const Request& request) {
  const std::shared_ptr<Reply> reply = submit(request);
  drain();
  expect_exact(*reply, request);
  return *reply;
}

void Rig::expect_exact(const Reply& reply, const Request& request) const {
  ASSERT_TRUE(reply.outcome);
  EXPECT_EQ(reply.outcome->error, "");
  Reply expected = expected_reply(runner.cache_layout(), request);
  if (reply.outcome->finish == Finish::kCancelled) {
    expected.tokens.resize(reply.tokens.size());
    expected.logprobs.resize(reply.logprobs.size());
    expected.prompt_logprobs.resize(reply.prompt_logprobs.size());
  }
  EXPECT_EQ(reply.tokens, expected.tokens);
  EXPECT_EQ(reply.logprobs, expected.logprobs);
  EXPECT_EQ(reply.prompt_logprobs, expected.prompt_logprobs);
}

}  // namespace sluice::engine
