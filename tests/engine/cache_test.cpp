// What the prefix cache saves, in memory and on disk, for every mixture of layer kinds.
#include <gmock/gmock.h>

#include <fstream>

#include "engine/kv_transfer/record_file.h"
#include "engine/rig.h"
#include "support/temporary_folder.h"

namespace sluice::engine {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

Options with_disk(const TemporaryFolder& folder, const std::string& fingerprint = "model") {
  Options options = Rig::options();
  options.disk_cache = {.directory = folder.path(), .fingerprint = fingerprint};
  return options;
}

std::vector<fs::path> files_in(const TemporaryFolder& folder) {
  return {fs::directory_iterator(folder.path()), fs::directory_iterator()};
}

// A template that, like Qwen3.5's, drops the reasoning of earlier turns when the user speaks again.
class Conversation {
 public:
  explicit Conversation(uint64_t seed) : seed_(seed) {}

  // Both return how many tokens of the next prompt the last prompt or reply already had.
  int add_user_message() {
    const int unchanged = user_end_;
    tokens_ = stripped_ = stripped_ + random_tokens(20, ++seed_);
    user_end_ = static_cast<int>(tokens_.size());
    return unchanged;
  }
  int add_tool_result(const Reply& reply) {
    const std::vector<Token> result = random_tokens(25, ++seed_);
    tokens_ = tokens_ + kOpener + reply.tokens;
    const auto unchanged = static_cast<int>(tokens_.size()) - 1;
    tokens_ = tokens_ + result;
    stripped_ = stripped_ + std::vector{reply.tokens.back()} + result;
    return unchanged;
  }
  Request request() const {
    Request next = make_request(tokens_ + kOpener, 30, seed_);
    next.snapshot_hints = {kSystemLength, user_end_, static_cast<int>(tokens_.size())};
    return next;
  }

  static constexpr int kSystemLength = 150;

 private:
  inline static const std::vector<Token> kOpener{1, 2, 3};
  uint64_t seed_;
  std::vector<Token> tokens_;
  std::vector<Token> stripped_ = random_tokens(kSystemLength, 0);
  int user_end_ = 0;
};

TEST_P(EveryFamily, EachTurnComputesOnlyWhatChanged) {
  Rig rig(layout());
  Conversation conversation(100);
  Reply reply;
  for (int turn = 0; turn < 10; ++turn) {
    const int unchanged =
        turn % 3 == 0 ? conversation.add_user_message() : conversation.add_tool_result(reply);
    reply = rig.complete(conversation.request());
    EXPECT_GE(reply.cached_tokens, unchanged) << "turn " << turn;
  }
  Conversation other(200);
  other.add_user_message();
  EXPECT_GE(rig.complete(other.request()).cached_tokens, Conversation::kSystemLength);
}

TEST_P(EveryFamily, EachTurnFindsTheLastOnDiskAfterARestart) {
  const TemporaryFolder folder;
  Conversation conversation(100);
  Reply reply;
  for (int turn = 0; turn < 10; ++turn) {
    const int unchanged =
        turn % 3 == 0 ? conversation.add_user_message() : conversation.add_tool_result(reply);
    reply = Rig(layout(), with_disk(folder)).complete(conversation.request());
    // The disk holds whole blocks and the ends of turns, where memory can resume within any block.
    EXPECT_GT(reply.cached_tokens, unchanged - kBlockTokens) << "turn " << turn;
  }
}

TEST_P(EveryFamily, ARepeatedPromptComputesOneToken) {
  Rig rig(layout());
  const Request request = make_request(random_tokens(200, 1), 5);
  EXPECT_EQ(rig.complete(request).cached_tokens, 0);
  EXPECT_EQ(rig.complete(request).cached_tokens, 199);
  EXPECT_EQ(rig.core.stats().prefix_cache_queries, 400);
  EXPECT_EQ(rig.core.stats().prefix_cache_hits, 199);
}

TEST_P(EveryFamily, APlaceWherePromptsDivergedIsRemembered) {
  Rig rig(layout());
  const auto branch = [&](Token first) {
    return rig.complete(make_request(random_tokens(211, 1) + std::vector{first} + random_tokens(90, 2), 2));
  };
  branch(1);
  branch(2);
  EXPECT_EQ(branch(3).cached_tokens, 211);
}

TEST_P(EveryFamily, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  Rig rig(layout());
  std::vector<std::pair<Request, std::shared_ptr<Reply>>> jobs;
  for (Token first = 0; first < 8; ++first) {
    const Request request = make_request(random_tokens(300, 1) + std::vector<Token>(10, first), 1);
    jobs.emplace_back(request, rig.submit(request));
  }
  rig.drain();
  for (const auto& [request, reply] : jobs) rig.expect_exact(*reply, request);
  EXPECT_EQ(rig.runner.rows_computed, 300 + 8 * 10);
}

TEST_P(EveryFamily, ACancelledPrefillIsKept) {
  Rig rig(layout());
  const Request request = make_request(random_tokens(500, 1), 3);
  for (int attempt = 0; attempt < 3; ++attempt) {
    const RequestId id = rig.submit(request)->id;
    rig.step();
    rig.core.cancel(id);
  }
  EXPECT_EQ(rig.complete(request).cached_tokens, 3 * 128);
  EXPECT_EQ(rig.runner.rows_computed, 502);
}

TEST_P(EveryFamily, SaltsResetsAndTheSwitchKeepPromptsApart) {
  const TemporaryFolder folder;
  Rig rig(layout(), with_disk(folder));
  Request request = make_request(random_tokens(100, 1), 2);
  rig.complete(request);
  request.cache_salt = "another tenant";
  EXPECT_EQ(rig.complete(request).cached_tokens, 0);
  EXPECT_EQ(rig.complete(request).cached_tokens, 99);
  rig.core.reset_prefix_cache();
  EXPECT_EQ(rig.complete(request).cached_tokens, 0);

  Options options = Rig::options();
  options.enable_prefix_caching = false;
  Rig uncached(layout(), options);
  uncached.complete(request);
  EXPECT_EQ(uncached.complete(request).cached_tokens, 0);
}

TEST_P(EveryFamily, AnyDamageOnDiskIsAMissAndIsMended) {
  const TemporaryFolder folder;
  const Request request = make_request(random_tokens(97, 1), 1);
  const auto cached_after_restart = [&] {
    return Rig(layout(), with_disk(folder)).complete(request).cached_tokens;
  };
  cached_after_restart();
  const std::vector<fs::path> files = files_in(folder);
  const auto overwrite = [](const fs::path& file, size_t offset) {
    std::fstream(file, std::ios::in | std::ios::out).seekp(static_cast<std::streamoff>(offset)) << "2!";
  };
  const std::vector<std::function<void(const fs::path&)>> damages{
      [&](const fs::path& file) { overwrite(file, kRecordMagic.size() - 2); },
      [&](const fs::path& file) { overwrite(file, kRecordHeaderBytes + 3); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) + 1); },
      [](const fs::path& file) { fs::remove(file); }};
  for (const auto& damage : damages) {
    for (const fs::path& file : files) damage(file);
    EXPECT_EQ(cached_after_restart(), 0);
    EXPECT_EQ(cached_after_restart(), 96);
  }
}

TEST(DiskCache, AnotherFingerprintIsAMiss) {
  const TemporaryFolder folder;
  const Request request = make_request(random_tokens(97, 1), 1);
  const CacheLayout layout = fake_layout({0}, false);
  Rig(layout, with_disk(folder, "bf16")).complete(request);
  EXPECT_EQ(Rig(layout, with_disk(folder, "int8")).complete(request).cached_tokens, 0);
  EXPECT_EQ(Rig(layout, with_disk(folder, "bf16")).complete(request).cached_tokens, 96);
}

TEST(DiskCache, KeepsToItsCapAndToItsOwnFiles) {
  const TemporaryFolder folder;
  std::ofstream(folder.path() / "notes.kv") << "mine";
  const fs::path leftover = folder.path() / (record_name({}) + ".tmp-abc123");
  std::ofstream(leftover) << "half written";
  Options options = with_disk(folder);
  options.disk_cache.max_bytes = 10 * (kRecordHeaderBytes + 256);
  const auto cached_after_restart = [&](int length, uint64_t seed) {
    return Rig(fake_layout({0}, false), options)
        .complete(make_request(random_tokens(length, seed), 1))
        .cached_tokens;
  };
  for (int seed = 0; seed < 5; ++seed) cached_after_restart(100, seed);
  EXPECT_EQ(files_in(folder).size(), 11);
  EXPECT_EQ(cached_after_restart(100, 4), 96);
  EXPECT_EQ(cached_after_restart(100, 0), 0);
  cached_after_restart(900, 9);
  EXPECT_EQ(cached_after_restart(900, 9), 10 * kBlockTokens);
  EXPECT_FALSE(fs::exists(leftover));
  for (const fs::path& file : files_in(folder)) {
    if (file.filename() == "notes.kv") continue;
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  }
  EXPECT_EQ(fs::file_size(folder.path() / "notes.kv"), 4);
}

TEST(DiskCache, AFolderThatFailsWarnsOnceAndServingGoesOn) {
  const TemporaryFolder folder;
  Options options = with_disk(folder);
  std::vector<std::string> warnings;
  options.disk_cache.warn = [&](const std::string& warning) { warnings.push_back(warning); };
  {
    Rig rig(fake_layout({0}, false), options);
    fs::remove(folder.path());
    rig.complete(make_request(random_tokens(200, 1), 5));
  }
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("No such file or directory")));

  std::ofstream(folder.path()) << "a file";
  EXPECT_THAT([&] { Rig(fake_layout({0}, false), options); },
              ThrowsMessage<std::runtime_error>(HasSubstr("--kv-cache-dir")));
}

TEST(DiskCache, WhatTheFirstReleaseWroteIsAMissThatTheCapClears) {
  const TemporaryFolder folder;
  fs::copy(SLUICE_SOURCE_DIR "/tests/engine/kv-cache-v1", folder.path());
  const std::vector<fs::path> old_files = files_in(folder);
  Options options = with_disk(folder);
  options.disk_cache.max_bytes = 6'000;
  for (int seed = 1; seed < 8; ++seed) {
    Rig rig(fake_layout({0, 7}, true), options);
    EXPECT_EQ(rig.complete(make_request(random_tokens(40, seed), 1)).cached_tokens, 0);
  }
  for (const fs::path& file : old_files) EXPECT_FALSE(fs::exists(file));
}

TEST(Memory, AWindowHoldsOnlyItsWindowAndTheLowestBlocksAreReused) {
  Options options = Rig::options();
  options.enable_prefix_caching = false;
  options.max_num_batched_tokens = 32;
  Rig rig(fake_layout({64}, false), options);
  for (int seed = 0; seed < 3; ++seed) rig.complete(make_request(random_tokens(800, seed), 100));
  EXPECT_LE(rig.runner.highest_block, 3);
}

TEST(Memory, TheLeastRecentlyUsedPrefixGoesFirst) {
  const CacheLayout layout = fake_layout({0}, false);
  Rig rig(layout, Rig::options(), min_cache_bytes(layout, Rig::options()));
  const auto cached = [&](int seed) {
    return rig.complete(make_request(std::vector{seed} + random_tokens(399, seed), 1)).cached_tokens;
  };
  cached(1);
  cached(2);
  cached(1);
  cached(3);
  EXPECT_EQ(cached(1), 399);
  EXPECT_LT(cached(2), 300);
}

TEST_P(EveryFamily, LimitsStayWithinTheBudget) {
  const size_t least = min_cache_bytes(layout(), Rig::options());
  for (const size_t budget : {least, least * 3 / 2, least * 50}) {
    const Limits limits = plan_limits(layout(), Rig::options(), budget);
    std::vector<int> counts = limits.blocks;
    counts.push_back(limits.state_slots);
    const KvCacheSpec spec(layout(), limits.max_context);
    const size_t bytes = layout().can_share ? place_pools(layout(), limits).bytes : spec.total_bytes(counts);
    EXPECT_LE(bytes, budget);
    EXPECT_GT(bytes + spec.total_bytes(std::vector(counts.size(), 1)), budget);
    EXPECT_GE(cache_tokens(layout(), limits), 1024);
  }
}

TEST(Memory, TooLittleNamesTheContextThatWouldFit) {
  EXPECT_THAT([] { plan_limits(fake_layout({0}, false), Rig::options(), 11 * 256); },
              ThrowsMessage<std::runtime_error>(HasSubstr("lower --max-model-len to 320")));
}

}  // namespace
}  // namespace sluice::engine
