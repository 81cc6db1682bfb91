#include "llm/loading/memory_plan.h"

#include <gmock/gmock.h>

#include "engine/engine.h"

namespace sluice::llm {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr size_t kMiB = size_t{1} << 20;

// With the 256 MiB that any process is given, it takes 2000 MiB. A block is 1 MiB.
MemoryProfile on_host(size_t available_mebibytes) {
  return {.layout = {.groups = {{.block_bytes = kMiB}}, .can_share = true},
          .weight_bytes = 1500 * kMiB,
          .available_bytes = available_mebibytes * kMiB,
          .working_bytes = 244 * kMiB};
}

engine::Options with_context(int blocks) {
  return {.max_model_len = blocks * kBlockTokens, .max_num_batched_tokens = 64};
}

MemoryPlan plan(const MemoryProfile& profile, const CacheConfig& config = {}, size_t encoder_mebibytes = 0) {
  return plan_memory({profile}, config, with_context(100), false, encoder_mebibytes * kMiB);
}

TEST(MemoryPlan, TheCacheGetsHalfOfWhatWeightsAndWorkingMemoryLeave) {
  const MemoryPlan made = plan(on_host(10'000));
  EXPECT_EQ(made.working_bytes, 500 * kMiB);
  EXPECT_EQ(made.cache_bytes, 4000 * kMiB);
  EXPECT_EQ(made.limits.at(0).shared_bytes, made.cache_bytes);
}

TEST(MemoryPlan, TheCacheGetsAllThatIsAllowedIfOneSequenceNeedsIt) {
  EXPECT_EQ(plan_memory({on_host(10'000)}, {}, with_context(5000), false).cache_bytes, 7000 * kMiB);
}

TEST(MemoryPlan, EachSettingSizesTheCache) {
  EXPECT_EQ(plan(on_host(10'000), {.gpu_memory_utilization = 0.75}).cache_bytes, 5500 * kMiB);
  EXPECT_EQ(plan(on_host(10'000), {.kv_cache_memory_bytes = 200 * kMiB}).cache_bytes, 200 * kMiB);
  EXPECT_EQ(plan(on_host(10'000), {.num_gpu_blocks_override = 300, .kv_cache_memory_bytes = 1}).cache_bytes,
            300 * kMiB);
}

TEST(MemoryPlan, TheImageEncoderComesOutOfTheCachesShare) {
  const MemoryPlan made = plan(on_host(10'000), {}, 1000);
  EXPECT_EQ(made.encoder_bytes, 1000 * kMiB);
  EXPECT_EQ(made.cache_bytes, 3500 * kMiB);
  EXPECT_THAT(made.warnings, IsEmpty());
}

TEST(MemoryPlan, AHugeImageEncoderLeavesACacheAndIsWarnedOf) {
  const MemoryPlan made = plan(on_host(10'000), {.gpu_memory_utilization = 0.5}, 9000);
  EXPECT_EQ(made.encoder_bytes, 1500 * kMiB);
  EXPECT_EQ(made.cache_bytes, 1500 * kMiB);
  EXPECT_THAT(made.warnings, ElementsAre(AllOf(HasSubstr("8.8 GiB"), HasSubstr("--language-model-only"))));
}

TEST(MemoryPlan, WorkingMemoryCanBeWhatDoesNotFit) {
  EXPECT_THAT([] { plan(on_host(1900), {.gpu_memory_utilization = 1}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("the model needs 2.0 GiB, and 1.9 GiB")));
}

TEST(MemoryPlan, AContextIsShortenedToTheLongestThatFitsOnlyIfItWasNotAskedFor) {
  const CacheConfig small{.kv_cache_memory_bytes = 40 * kMiB};
  engine::Options options = with_context(100);
  EXPECT_THAT([&] { plan_memory({on_host(10'000)}, small, options, false); },
              ThrowsMessage<std::runtime_error>(HasSubstr("lower --max-model-len")));
  options.max_model_len = plan_memory({on_host(10'000)}, small, options, true).max_model_len;
  EXPECT_LE(engine::min_cache_bytes(on_host(0).layout, options), 40 * kMiB);
  ++options.max_model_len;
  EXPECT_GT(engine::min_cache_bytes(on_host(0).layout, options), 40 * kMiB);
}

TEST(MemoryPlan, ADraftModelAddsItsWeightsAndTakesItsShareOfTheCache) {
  MemoryProfile draft = on_host(10'000);
  draft.layout.groups[0].block_bytes = kMiB / 4;
  draft.weight_bytes = 500 * kMiB;
  draft.working_bytes = 0;
  const MemoryPlan made = plan_memory({on_host(10'000), draft}, {}, with_context(100), false);
  EXPECT_EQ(made.cache_bytes, 3750 * kMiB);
  EXPECT_NEAR(made.limits.at(0).blocks.at(0), 3000, 1);
  EXPECT_NEAR(made.limits.at(1).blocks.at(0), 3000, 1);
}

TEST(MemoryPlan, TheFullestDeviceBoundsTheCache) {
  MemoryProfile split = on_host(0);
  split.devices = {{"first", 8000 * kMiB, 8000 * kMiB, 1000 * kMiB, 0.5},
                   {"second", 8000 * kMiB, 8000 * kMiB, 3000 * kMiB, 0.5}};
  EXPECT_EQ(plan(split, {.gpu_memory_utilization = 0.5}).cache_bytes, 2000 * kMiB);
  EXPECT_THAT([&] { plan(split, {.gpu_memory_utilization = 0.25}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("too little memory on second")));
}

}  // namespace
}  // namespace sluice::llm
