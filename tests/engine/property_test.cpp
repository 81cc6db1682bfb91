// Random traffic on a tiny pool, which all kinds of layer share: every block is audited after each step, and
// every reply must be exact.
#include <cstdlib>
#include <random>

#include "engine/rig.h"
#include "support/temporary_folder.h"

namespace sluice::engine {
namespace {

constexpr int kContext = 256;

class Traffic {
 public:
  Traffic(const CacheLayout& layout, uint64_t seed, bool is_async) : random_(seed) {
    Options options{.max_model_len = kContext,
                    .max_num_seqs = 2 + below(10),
                    .max_num_batched_tokens = std::array{5, 33, 64, 200}[below(4)],
                    .enable_prefix_caching = below(8) != 0,
                    .speculation = {.num_speculative_tokens = below(2) * (1 + below(6))}};
    if (below(3) != 0) options.speculation.lookup = {1 + below(31), 1, 64, 100 << below(6), below(20)};
    options.hints = Rig::kHints;
    options.async_scheduling = is_async;
    if (below(3) == 0) options.disk_cache = {.directory = folder_.path(), .max_bytes = 3'000U << below(5)};
    std::unique_ptr<FakeModelRunner> draft;
    if (below(2) == 0 && !is_async) {
      const CacheLayout small = below(2) == 0 ? layout : fake_layout({0, 20}, true);
      const Limits limits = plan_limits(small, options, min_cache_bytes(small, options) * (1 + below(3)));
      draft = std::make_unique<FakeModelRunner>(small, limits, below(2));
    }
    const size_t bytes = min_cache_bytes(layout, options) * (2 + below(6)) / 2;
    rig_ = std::make_unique<Rig>(layout, options, bytes, std::move(draft));
    rig_->runner.draft_rows = below(3) * 7;
    rig_->runner.after_run = [this](const StepInput& batch, auto) {
      rig_->now += 0.1 + 0.01 * std::ssize(batch.tokens);
    };
  }

  Stats run() {
    for (int step = 0; step < 250; ++step) {
      if (below(10) == 0) arrive();
      if (!jobs_.empty()) disturb(*jobs_[jobs_.size() - 1 - below(std::min<int>(8, jobs_.size()))].reply);
      if (below(200) == 0) rig_->core.reset_prefix_cache();
      rig_->step();
    }
    for (const Job& job : jobs_) read_again(*job.reply);
    rig_->drain();
    for (Job& job : jobs_) {
      if (job.request.guide) job.request.guide = std::make_shared<ForcingGuide>(9, 4);
      rig_->expect_exact(*job.reply, job.request);
    }
    const Stats stats = rig_->core.stats();
    EXPECT_EQ(stats.running + stats.waiting, 0);
    EXPECT_EQ(stats.cache_usage, 0);
    return stats;
  }

  int overlapped_steps() const { return rig_->async_runner.overlapped_steps; }

 private:
  struct Job {
    Request request;
    std::shared_ptr<Reply> reply;
  };

  int below(int bound) { return static_cast<int>(random_() % bound); }

  // New text, a repeat, a continuation of a reply, or a branch off one.
  std::vector<Token> next_prompt() {
    std::vector<Token> prompt;
    if (!jobs_.empty() && below(5) != 0) {
      const Job& earlier = jobs_[jobs_.size() - 1 - below(std::min<int>(4, jobs_.size()))];
      if (below(4) == 0) return earlier.request.prompt;
      prompt = earlier.request.prompt + earlier.reply->tokens;
      if (below(2) == 0) prompt.resize(below(static_cast<int>(prompt.size())));
    }
    prompt = prompt + random_tokens(1 + below(90), random_());
    prompt.resize(std::min<size_t>(prompt.size(), kContext - 1 - below(60)));
    return prompt;
  }

  void arrive() {
    Request request = make_request(next_prompt(), 0);
    const auto length = static_cast<int>(request.prompt.size());
    request.sampling.max_tokens = std::min(below(70), kContext - length);
    request.sampling.temperature = static_cast<float>(below(2));
    request.sampling.frequency_penalty = 0.1F * static_cast<float>(below(2));
    if (below(4) == 0) request.sampling.stop_token_ids = {below(kFakeVocab)};
    if (below(8) == 0) request.sampling.prompt_logprobs = 0;
    if (below(3) == 0) request.sampling.logprobs.reset();
    request.snapshot_hints = {below(length), length / kBlockTokens * kBlockTokens};
    request.cache_salt = below(8) == 0 ? "salt" : "";
    request.priority = below(6) == 0 ? -1 : 0;
    request.batch_index = below(4) == 0 ? below(5) : 0;
    for (int copies = below(5) == 0 ? 3 : 1; copies > 0; --copies) {
      request.sampling.seed = random_();
      request.guide = below(4) == 0 ? std::make_shared<ForcingGuide>(9, 4) : nullptr;
      jobs_.push_back({request, rig_->submit(request)});
    }
  }

  void disturb(Reply& reply) {
    if (below(30) == 0) rig_->core.cancel(reply.id);
    if (below(20) == 0) reply.is_reading = false;
    if (below(5) == 0) read_again(reply);
  }

  void read_again(Reply& reply) {
    reply.is_reading = true;
    rig_->core.resume(reply.id);
  }

  std::mt19937_64 random_;
  TemporaryFolder folder_;
  std::unique_ptr<Rig> rig_;
  std::vector<Job> jobs_;
};

void check_random_traffic(const CacheLayout& layout, bool is_async) {
  const char* wanted = std::getenv("SLUICE_PROPERTY_SEEDS");
  const int seeds = wanted == nullptr ? 16 : std::stoi(wanted);
  Stats total;
  int overlapped_steps = 0;
  for (int seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Traffic traffic(layout, seed, is_async);
    const Stats stats = traffic.run();
    overlapped_steps += traffic.overlapped_steps();
    total.preemptions += stats.preemptions;
    total.prefix_cache_hits += stats.prefix_cache_hits;
    total.speculation.draft_tokens += stats.speculation.draft_tokens;
    total.speculation.accepted_tokens += stats.speculation.accepted_tokens;
  }
  // The traffic must reach the paths that it is meant to test.
  EXPECT_GT(total.preemptions, 10);
  EXPECT_GT(total.prefix_cache_hits, 1000);
  EXPECT_GT(total.speculation.accepted_tokens, 100);
  EXPECT_GT(total.speculation.draft_tokens, total.speculation.accepted_tokens + 100);
  EXPECT_EQ(overlapped_steps > 1000, is_async);
}

TEST_P(EveryFamily, RandomTrafficLosesNoBlockAndChangesNoReply) { check_random_traffic(layout(), false); }

TEST_P(EveryFamily, AsyncSchedulingLosesNoBlockAndChangesNoReply) { check_random_traffic(layout(), true); }

}  // namespace
}  // namespace sluice::engine
