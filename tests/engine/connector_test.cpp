// The cache over a KvConnector: what its keys depend on, and that nobody waits for another's prefix.
#include <sys/resource.h>

#include <atomic>
#include <map>
#include <mutex>

#include "engine/rig.h"
#include "support/temporary_folder.h"

namespace sluice::engine {
namespace {

// A second implementation, as a remote store would be. While it is held, it answers nothing.
class MemoryConnector final : public KvConnector {
 public:
  void match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) override {
    answer(holds_matches, [this, keys = std::move(keys), done = std::move(done)] {
      ++matches;
      std::vector<bool> found;
      found.reserve(keys.size());
      for (const Digest& key : keys) found.push_back(records.contains(key));
      done(found);
    });
  }
  void load(const Digest& key, size_t /*bytes*/,
            std::function<void(Status, std::vector<std::byte>)> done) override {
    answer(holds_loads, [this, key, done = std::move(done)] {
      done(is_down ? Status::kUnavailable : Status::kLoaded, records.at(key));
    });
  }
  void save(const Digest& key, std::vector<std::byte> payload) override {
    answer(false, [&] { records[key] = std::move(payload); });
  }
  bool renew(const Digest& /*key*/) override { return false; }
  void discard(const Digest& key) override {
    answer(false, [&] { records.erase(key); });
  }
  void clear(const Digest& /*model*/) override {}
  bool can_hold(size_t /*records*/, uint64_t /*bytes*/) const override { return true; }
  bool is_backed_up() const override { return false; }
  void flush() override {}

  bool is_holding() {
    const std::lock_guard lock(mutex_);
    return !held_.empty();
  }
  void release() {
    const std::lock_guard lock(mutex_);
    holds_matches = holds_loads = false;
    for (const auto& action : std::exchange(held_, {})) action();
  }

  std::atomic<bool> holds_matches = false;
  std::atomic<bool> holds_loads = false;
  std::atomic<int> matches = 0;
  bool is_down = false;
  std::map<Digest, std::vector<std::byte>> records;

 private:
  void answer(const std::atomic<bool>& holds, std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    holds ? held_.push_back(std::move(action)) : action();
  }

  std::mutex mutex_;
  std::vector<std::function<void()>> held_;
};

class Connector : public EveryFamily {
 protected:
  Connector() {
    options.kv_connector = store;
    Rig(layout(), options).complete(request);
  }

  const std::shared_ptr<MemoryConnector> store = std::make_shared<MemoryConnector>();
  Options options = Rig::options();
  const Request request = make_request(random_tokens(200, 1), 1);
};
INSTANTIATE_TEST_SUITE_P(, Connector, testing::ValuesIn(families()), testing::PrintToStringParamName());

TEST_P(Connector, OthersDecodeWhileOneWaitsForItsPrefix) {
  for (std::atomic<bool>* holds : {&store->holds_matches, &store->holds_loads}) {
    Rig rig(layout(), options);
    const auto other = rig.submit(make_request(random_tokens(5, 2), 100));
    while (other->tokens.empty()) rig.step();
    *holds = true;
    rig.waits_for_jobs = false;
    const auto reply = rig.submit(request);
    for (int step = 0; step < 50; ++step) rig.step();
    EXPECT_EQ(other->tokens.size(), 51);
    EXPECT_EQ(reply->cached_tokens, -1);
    store->release();
    rig.waits_for_jobs = true;
    rig.drain();
    rig.expect_exact(*reply, request);
    EXPECT_EQ(reply->cached_tokens, layout() == families().front().layout ? 192 : 199);
    EXPECT_EQ(rig.core.stats().external_hits, reply->cached_tokens);
  }
}

TEST_P(Connector, ARequestMayBeCancelledWhileItsPrefixIsOnItsWay) {
  Rig rig(layout(), options);
  store->holds_loads = true;
  const auto reply = rig.submit(request);
  // Any step may start the load, even the first, and waiting for a load that is held would never end.
  rig.waits_for_jobs = false;
  while (!store->is_holding()) rig.step();
  rig.core.cancel(reply->id);
  store->release();
  rig.waits_for_jobs = true;
  rig.complete(make_request(random_tokens(200, 2), 3));
  EXPECT_EQ(reply->outcome->finish, Finish::kCancelled);
}

TEST_P(Connector, AStoreThatIsDownCostsARecomputationAndNoRecord) {
  store->is_down = true;
  EXPECT_EQ(Rig(layout(), options).complete(request).cached_tokens, 0);
  store->is_down = false;
  EXPECT_GE(Rig(layout(), options).complete(request).cached_tokens, 192);
}

TEST_P(Connector, AnotherContextLengthStepSizeOrCacheSizeStillHits) {
  for (const int length : {256, 4096}) {
    options.max_model_len = length;
    options.max_num_batched_tokens = length / 16;
    EXPECT_GE(Rig(layout(), options, 100'000).complete(request).cached_tokens, 192);
  }
}

TEST_P(Connector, OtherArithmeticUnderTheSameFingerprintIsAMiss) {
  FakeModelRunner runner(layout(), plan_limits(layout(), options, Rig::kRoomy), 1);
  EngineCore core(runner, options);
  const auto reply = std::make_shared<Reply>();
  Request copy = request;
  copy.listener = reply;
  core.add(std::make_unique<Sequence>(1, std::move(copy), kFakeVocab, options.max_model_len, 0));
  while (core.step() || core.wait_for_jobs()) {
  }
  EXPECT_EQ(reply->cached_tokens, 0);
}

TEST_P(Connector, ADraftModelResumesFromItToo) {
  options.speculation.num_speculative_tokens = 3;
  options.disk_cache.draft_fingerprint = "draft";
  const Request longer = make_request(random_tokens(400, 3), 6);
  int rows = 0;
  for (int start = 0; start < 2; ++start) {
    Rig rig(layout(), options, Rig::kRoomy,
            std::make_unique<FakeModelRunner>(layout(), plan_limits(layout(), options, Rig::kRoomy)));
    rig.draft->rows_computed = 0;
    rig.complete(longer);
    EXPECT_GT(rig.core.stats().speculation.accepted_tokens, 0);
    rows = rig.draft->rows_computed;
  }
  EXPECT_LT(rows, kBlockTokens + 10);
}

TEST(Search, IsMadeOnceHoweverLongARequestWaits) {
  const auto store = std::make_shared<MemoryConnector>();
  Options options = Rig::options();
  options.kv_connector = store;
  const CacheLayout layout = fake_layout({0}, false);
  Rig rig(layout, options, min_cache_bytes(layout, options));
  for (int seed = 0; seed < 2; ++seed) rig.submit(make_request(random_tokens(600, seed), 100));
  for (int step = 0; step < 3; ++step) rig.step();
  const int matches = store->matches;
  for (int step = 0; step < 50; ++step) rig.step();
  EXPECT_EQ(rig.core.stats().waiting, 1);
  EXPECT_EQ(store->matches, matches);
}

class SharedFolder : public testing::Test {
 protected:
  Options options_of(const std::string& model) const {
    Options options = Rig::options();
    options.disk_cache = {.directory = folder.path(), .fingerprint = model};
    return options;
  }
  int cached_after_restart(const std::string& model) const {
    return Rig(layout, options_of(model)).complete(request).cached_tokens;
  }

  const TemporaryFolder folder;
  const CacheLayout layout = fake_layout({0}, true);
  const Request request = make_request(random_tokens(100, 1), 1);
};

TEST_F(SharedFolder, AResetDeletesOnlyThisModelsFilesAndOnlyIfAsked) {
  cached_after_restart("ours");
  cached_after_restart("theirs");
  Rig(layout, options_of("ours")).core.reset_prefix_cache(false);
  EXPECT_EQ(cached_after_restart("ours"), 99);
  Rig(layout, options_of("ours")).core.reset_prefix_cache(true);
  EXPECT_EQ(cached_after_restart("ours"), 0);
  EXPECT_EQ(cached_after_restart("theirs"), 99);
}

TEST_F(SharedFolder, ALackOfDescriptorsDeletesNothing) {
  cached_after_restart("ours");
  {
    Rig rig(layout, options_of("ours"));
    // UBSan needs descriptors for the first use of each type, so the same code runs once before.
    rig.complete(request);
    rig.core.reset_prefix_cache(false);
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    const rlimit none{0, limit.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
    const int cached = rig.complete(request).cached_tokens;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    EXPECT_EQ(cached, 0);
    rig.core.reset_prefix_cache(false);
    EXPECT_EQ(rig.complete(request).cached_tokens, 99);
  }
  EXPECT_EQ(cached_after_restart("ours"), 99);
}

}  // namespace
}  // namespace sluice::engine
