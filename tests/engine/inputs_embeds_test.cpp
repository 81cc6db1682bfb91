// Prompts with input embeddings, and pooling requests.
#include <atomic>
#include <latch>
#include <set>

#include "engine/rig.h"

namespace sluice::engine {
namespace {

Request with_embeds(Request request, int position, int rows, const std::string& key) {
  request.media = {
      {{.position = position, .rows = rows, .bidirectional = true}}, {key}, request.prompt[position]};
  std::fill_n(request.prompt.begin() + position, rows, request.media.placeholder_token);
  return request;
}

TEST_P(EveryFamily, NoChunkEndsInsideBidirectionalEmbedsEvenInTheSmallestCache) {
  Rig rig(layout(), Rig::options(), min_cache_bytes(layout(), Rig::options()));
  rig.runner.after_run = [](const StepInput& batch, auto) {
    for (const StepSequence& chunk : batch.sequences) {
      const InputEmbeds* embeds = embeds_at(chunk.inputs_embeds, chunk.position + chunk.rows);
      EXPECT_TRUE(embeds == nullptr || embeds->position == chunk.position + chunk.rows);
    }
  };
  std::vector<std::pair<Request, std::shared_ptr<Reply>>> open;
  for (int seed = 0; seed < 12; ++seed) {
    Request request = with_embeds(make_request(random_tokens(300, seed), 30), 17 * seed, 100, "same");
    open.emplace_back(request, rig.submit(request));
    rig.step();
  }
  rig.drain();
  for (const auto& [request, reply] : open) rig.expect_exact(*reply, request);
}

TEST(InputsEmbeds, TheCacheTellsThemApartByTheirKeys) {
  Rig rig(fake_layout({0}, false));
  const auto cached = [&](const std::string& key) {
    return rig.complete(with_embeds(make_request(random_tokens(200, 1), 2), 50, 100, key)).cached_tokens;
  };
  EXPECT_EQ(cached("a cat"), 0);
  EXPECT_EQ(cached("a dog"), 50);
  EXPECT_EQ(cached("a cat"), 199);
}

TEST(InputsEmbeds, WithoutKeysTheyAreNeverCached) {
  Rig rig(fake_layout({0}, false));
  Request request = with_embeds(make_request(random_tokens(200, 1), 2), 50, 100, "");
  request.media.hashes.clear();
  const auto first = rig.submit(request);
  const auto second = rig.submit(request);
  rig.drain();
  EXPECT_EQ(first->cached_tokens + second->cached_tokens, 0);
  EXPECT_EQ(rig.complete(request).cached_tokens, 0);
  EXPECT_EQ(rig.complete(make_request(request.prompt, 2)).cached_tokens, 0);
  EXPECT_EQ(rig.complete(request).cached_tokens, 0);
}

TEST(InputsEmbeds, AnEncodersRowsComeFromTheCacheWholeOrNotAtAll) {
  const CacheLayout layout = fake_layout({0}, false);
  Request request = with_embeds(make_request(random_tokens(110, 1), 2), 0, 100, "a window");
  request.media.encoder_rows = 100;
  // Each longer prompt in between evicts more of the first one's blocks, from the end.
  std::set<int> cached;
  for (int length = 20; length < Rig::options().max_model_len - 2; length += 8) {
    Rig rig(layout, Rig::options(), min_cache_bytes(layout, Rig::options()));
    rig.complete(request);
    rig.complete(make_request(random_tokens(length, 2), 2));
    const Reply reply = rig.complete(request);
    rig.expect_exact(reply, request);
    cached.insert(reply.cached_tokens);
  }
  EXPECT_EQ(cached, (std::set{0, 109}));
}

Request with_encoder(Request request, Media::Encoder encode) {
  request.media.encoders = {std::move(encode)};
  return request;
}

TEST_P(EveryFamily, AnImageIsEncodedOnlyIfItsPositionsAreNotCached) {
  Rig rig(layout());
  rig.runner.after_run = [](const StepInput& batch, auto) {
    for (const StepSequence& chunk : batch.sequences) {
      const InputEmbeds& image = chunk.inputs_embeds.front();
      EXPECT_TRUE(image.values || chunk.position >= image.end());
    }
  };
  std::atomic<int> encoded = 0;
  const Request request =
      with_encoder(with_embeds(make_request(random_tokens(200, 1), 2), 50, 100, "a cat"), [&] {
        ++encoded;
        return std::make_shared<std::vector<float>>();
      });
  rig.complete(request);
  rig.complete(request);
  EXPECT_EQ(encoded, 1);
  rig.core.reset_prefix_cache();
  rig.complete(request);
  EXPECT_EQ(encoded, 2);
}

TEST(InputsEmbeds, AStuckEncoderIsSeenAndFailsItsRequestAlone) {
  std::latch entered(1);
  std::latch gate(1);
  Rig rig(fake_layout({0}, false));
  rig.waits_for_jobs = false;
  const auto stuck = rig.submit(with_encoder(
      with_embeds(make_request(random_tokens(200, 1), 2), 50, 100, "a cat"), [&]() -> Media::Values {
        entered.count_down();
        gate.wait();
        throw std::runtime_error("no memory");
      }));
  EXPECT_EQ(rig.core.encoder_seconds(), 0);
  rig.complete(make_request(random_tokens(200, 1), 20));
  entered.wait();
  EXPECT_GT(rig.core.encoder_seconds(), 0);
  gate.count_down();
  rig.waits_for_jobs = true;
  rig.drain();
  EXPECT_EQ(stuck->outcome->error, "no memory");
  EXPECT_EQ(rig.core.encoder_seconds(), 0);
}

TEST(Outputs, OnlyTheRowsThatWereAskedForAreGiven) {
  struct Rows : Reply {
    void on_output(std::span<const float> row) override { rows.emplace_back(row.begin(), row.end()); }
    std::vector<std::vector<float>> rows;
  };
  const auto rows_of = [](Outputs outputs) {
    Rig rig(fake_layout({0}, false));
    const auto listener = std::make_shared<Rows>();
    Request request{.prompt = random_tokens(300, 1), .listener = listener, .outputs = outputs};
    rig.core.add(std::make_unique<Sequence>(1, std::move(request), kFakeVocab, 1024, 0));
    rig.drain();
    EXPECT_TRUE(listener->outcome && listener->tokens.empty());
    return listener->rows;
  };
  const auto all = rows_of({0, 300});
  ASSERT_EQ(all.size(), 300);
  EXPECT_EQ(rows_of({0, 1}), std::vector(all.begin(), all.begin() + 1));
  EXPECT_EQ(rows_of({120, 20}), std::vector(all.begin() + 120, all.begin() + 140));
  EXPECT_EQ(rows_of({299, 1}), std::vector(all.end() - 1, all.end()));
}

}  // namespace
}  // namespace sluice::engine
