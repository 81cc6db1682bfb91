// Limits that would cost too much to reach through a running server.
#include <gmock/gmock.h>

#include <future>
#include <latch>

#include "llm/lora/registry.h"
#include "llm/memory_quota.h"
#include "llm/speech/segments.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

auto is_overloaded() {
  return testing::Throws<RequestError>(testing::Property(&RequestError::kind, ErrorKind::kOverloaded));
}

TEST(MemoryQuota, RefusesOthersUntilTheHolderLetsGo) {
  const MemoryQuota held("sound", 100);
  const std::shared_ptr<void> first = held.hold(100);
  EXPECT_NO_THROW(held.check_room());
  std::shared_ptr<void> second = held.hold(500);
  EXPECT_THAT([&] { held.check_room(); }, is_overloaded());
  EXPECT_NO_THROW(held.check_room(500));
  second.reset();
  EXPECT_NO_THROW(held.check_room());
}

TEST(TranscriptionRequest, WindowsThatBarelyAdvanceAreFew) {
  constexpr Token kFirstTime = 1000;
  constexpr int kWindow = 3000;
  constexpr int kHour = 120 * kWindow;
  const std::vector<Token> tokens = {kFirstTime, 7, kFirstTime + 1, kFirstTime + 1};
  EXPECT_EQ(split_into_segments(tokens, kFirstTime, 0, kWindow).frames_done, 2);
  EXPECT_GE(min_frames_done(7 * 120), kHour);
  for (int windows = 1; windows < 120; ++windows) EXPECT_LT(min_frames_done(windows), windows * kWindow / 4);
}

TEST(LoraRegistry, TheirNumberIsBounded) {
  LoraRegistry adapters([](LoraAdapter& /*adapter*/) {}, {});
  for (int index = 0; index < 1024; ++index) adapters.load(std::to_string(index), "folder", false);
  EXPECT_THAT([&] { adapters.load("more", "folder", false); },
              testing::ThrowsMessage<RequestError>(testing::HasSubstr("limit of 1024")));
  EXPECT_NO_THROW(adapters.load("0", "other", true));
}

TEST(LoraRegistry, FewLoadsWaitBehindASlowOne) {
  std::latch refused(1);
  LoraRegistry adapters([&](LoraAdapter& /*adapter*/) { refused.wait(); }, {});
  const auto load = [&](int index) {
    try {
      adapters.load(std::to_string(index), "folder", false);
    } catch (const RequestError& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kOverloaded);
      refused.count_down();
    }
  };
  std::vector<std::future<void>> loads(5);
  for (int index = 0; index < 5; ++index) loads[index] = std::async(std::launch::async, load, index);
  loads.clear();
  EXPECT_EQ(adapters.list().size(), 4);
  EXPECT_NO_THROW(adapters.load("later", "folder", false));
}

}  // namespace
}  // namespace sluice::llm
