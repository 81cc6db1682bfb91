// Batches, input embeddings, adapters, several devices and the sampler.
#include <cmath>

#include "cuda/backend/fixture.h"
#include "executor/sampler.h"

namespace sluice::test {
namespace {

using AttentionMask = op::MaskedAttention::AttentionMask;

constexpr int kWidth = 24;

class Batches : public OnCuda {
 protected:
  Value linear(Value x, int outputs) {
    return graph_.add(op::Linear{projection(outputs, x.width, {Encoding::Codes::kBF16})}, {x});
  }
  Value norm(Value x) { return graph_.add(op::Norm{x.width, 1e-5F}, {x}); }

  // Layers with a window, recurrent state, experts and full attention, and a tied lm_head.
  void build_model() {
    const MatrixPtr table = weights(kVocabulary, kWidth, {Encoding::Codes::kBF16});
    const Value angles = graph_.add(op::RopeCosSin{normal(4)});
    Value x = graph_.add(op::Embed{table});
    const auto attention = [&](int window) {
      const Value h = norm(x);
      const std::array qkv = {linear(h, 24), linear(h, 8), linear(h, 8)};
      const int cache = graph_.add_cache({1, 8, window});
      graph_.add(op::KvWrite{cache}, {graph_.add(op::Rope{8, 4}, {qkv[1], angles}), qkv[2]});
      const Value queries = graph_.add(op::Rope{8, 4}, {qkv[0], angles});
      x = graph_.add(op::Add{}, {x, linear(graph_.add(op::Attention{cache, 0.3F}, {queries}), kWidth)});
    };
    attention(40);
    const Value h = norm(x);
    const Value mixed = graph_.add(op::CausalConv{4, normal(4 * 24)}, {linear(h, 24)});
    const Value delta =
        graph_.add(op::GatedDelta{1, 1, 8, 8, {0.1F}, {0}}, {mixed, linear(h, 1), linear(h, 1)});
    x = graph_.add(op::Add{}, {x, linear(delta, kWidth)});
    op::Experts moe;
    for (int i = 0; i < 3; ++i)
      moe.experts.push_back({projection(8, kWidth), projection(8, kWidth), projection(kWidth, 8)});
    const Value routed = norm(x);
    x = graph_.add(op::Add{},
                   {x, graph_.add(moe, {routed, graph_.add(op::TopKRouter{3}, {linear(routed, 3)})})});
    attention(0);
    graph_.add_output(kHiddenStates, x = norm(x));
    graph_.add(op::Linear{{table}}, {x});
  }

  // Chunks of all sizes, then decode steps that replay graphs, with a move to other blocks between them.
  void expect_same_bits_alone_and_batched() {
    const std::vector<std::vector<Token>> sequences = {tokens(290, kVocabulary), tokens(40, kVocabulary),
                                                       tokens(30, kVocabulary)};
    Harness batched = harness(sequences);
    batched.step({{0, 250}, {1, 3}});
    batched.step({{2, 22}, {0, 33}, {1, 29}});
    batched.relocate(0);
    batched.relocate(1);
    for (int i = 0; i < 4; ++i) batched.step({{0, 1}, {1, 1}, {2, 1}});
    for (int i = 0; i < 3; ++i) batched.step({{2, 1}, {0, 1}, {1, 1}});
    batched.step({{1, 1}, {2, 1}});
    Harness alone = harness(sequences);
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(largest_difference(batched.logits(i), alone.run(i, 290)), 0) << i;
      EXPECT_LT(largest_difference(batched.logits(i), interpret(graph_, sequences[i])),
                precision_.float32 ? 0.01 : 0.15);
    }
  }
};

TEST_F(Batches, GiveTheSameBitsAloneAndBatched) {
  precision_ = {};
  build_model();
  expect_same_bits_alone_and_batched();
}

TEST_F(Batches, RunSplitOverTwoDevices) {
  device_count_ = 2;
  build_model();
  for (const DeviceMemory& device : backend()->profile(graph_, {1, 1, 1, 1}).devices)
    EXPECT_GT(device.cache_fraction, 0);
  expect_same_bits_alone_and_batched();
}

TEST_F(Batches, RunWithSomeOrAllExpertsOnTheCpu) {
  build_model();
  for (const size_t bytes : {size_t{1}, size_t{1} << 30}) {
    parallelism_.offload_bytes = bytes;
    EXPECT_GT(backend()->profile(graph_, {1, 1, 1, 1}).offloaded_bytes, 0);
    const std::vector<Token> sequence = tokens(24, kVocabulary);
    Harness runs = harness({sequence, sequence});
    EXPECT_LT(largest_difference(runs.run(0, 24), interpret(graph_, sequence)), 0.01);
    EXPECT_EQ(largest_difference(runs.run(1, 3), runs.logits(0)), 0);
  }
}

TEST_F(Batches, GiveOnlyTheRowsAndOutputsAskedFor) {
  build_model();
  const std::vector<Token> sequence = tokens(40, kVocabulary);
  Harness runs = harness({sequence});
  runs.read_instead(std::string(kHiddenStates));
  runs.step({{0, 3}}, 7);
  runs.step({{0, 2}}, 7);
  runs.step({{0, 35}}, 7);
  Table expected = interpret(up_to_output(graph_, std::string(kHiddenStates)), sequence);
  for (size_t row = 0; row < expected.size(); ++row) expected[row].resize(row % 7 == 0 ? kWidth : 0);
  EXPECT_LT(largest_difference(runs.logits(0), expected), 0.01);
}

TEST_F(Batches, NeverReadWhatAnotherSequenceLeftInTheCache) {
  build_model();
  Harness runs = harness({tokens(9, kVocabulary)});
  const Table clean = runs.run(0, 4);
  const CacheLayout& layout = runs.runner().cache_layout();
  for (int entry = 0; entry < 2; ++entry) {
    for (int group = 0; group < std::ssize(layout.groups); ++group)
      runs.runner().write_block(group, entry, std::vector(layout.groups[group].block_bytes, std::byte{0xFF}));
    runs.runner().write_state(entry, std::vector(layout.state_bytes, std::byte{0xFF}));
  }
  EXPECT_EQ(largest_difference(runs.run(0, 4), clean), 0);
}

TEST_F(Batches, AStepMayBeSubmittedBeforeItsTokensAreKnown) {
  precision_ = {};
  build_model();
  const std::vector<SamplingParams> params = {{.seed = 1, .logprobs = 0}, {.seed = 2, .logprobs = 0}};
  const TokenHistory history({}, {});
  const auto generate = [&](bool is_async) {
    const auto runner = backend()->compile(graph_, {2, 2, 2, 32, {2, 2}, 2});
    if (is_async) EXPECT_TRUE(runner->enable_async());
    std::vector<std::pair<Token, float>> generated;
    std::future<StepOutput> last;
    const auto collect = [&] {
      for (const Sample& sample : last.get())
        generated.emplace_back(sample.token, sample.logprobs->chosen.logprob);
    };
    for (int position = 0; position < 6; ++position) {
      StepInput input{{3, 4}, {{0, 1, position, {{0}, {0}}, 0}, {1, 1, position, {{1}, {1}}, 1}}, {0, 1}};
      // The samples are in the other order than the rows.
      if (position > 0 && is_async) input.sampled_tokens = {{0, 1}, {1, 0}};
      if (position > 0 && !is_async) {
        collect();
        input.tokens = {generated.end()[-1].first, generated.end()[-2].first};
      }
      const StepId step = runner->forward(input);
      if (last.valid()) collect();
      last = runner->sample(
          step,
          std::array{SampleRow{.row = 1, .position = position, .params = &params[1], .history = &history},
                     SampleRow{.row = 0, .position = position, .params = &params[0], .history = &history}});
      EXPECT_EQ(last.wait_for(std::chrono::seconds(0)) == std::future_status::deferred, is_async);
    }
    collect();
    return generated;
  };
  EXPECT_EQ(generate(true), generate(false));

  device_count_ = 2;
  EXPECT_FALSE(backend()->compile(graph_, {2, 2, 2, 32, {2, 2}, 2})->enable_async());
}

class InputsEmbeds : public OnCuda {
 protected:
  static constexpr int kLength = 70;

  InputEmbeds embeds(int position, int rows, int grid_columns = 0) {
    return {position,     rows, kWidth, std::make_shared<std::vector<float>>(normal(rows * kWidth)),
            grid_columns, true};
  }

  Value attend(int cache, AttentionMask mask, int radius = 0) {
    graph_.add(op::KvWrite{cache}, {input(kWidth), input(kWidth)});
    return graph_.add(op::MaskedAttention{{cache, 0.3F}, mask, radius}, {input(2 * kWidth)});
  }

  // Runs the sequences side by side, in steps that end at `ends`.
  void expect_right(const std::vector<SequenceInputs>& sequences, const std::vector<int>& ends,
                    double bound) {
    const std::vector<Token> sequence = tokens(kLength, kVocabulary);
    const auto count = static_cast<int>(sequences.size());
    const std::unique_ptr<Backend> chosen = backend();
    const auto runner =
        chosen->compile(graph_, {count * kLength, count, count * kLength, kLength, {3 * count}});
    std::vector<Table> tables(count, Table(kLength));
    for (int position = 0; const int end : ends) {
      StepInput batch;
      std::vector<std::vector<double>*> wanted;
      for (int i = 0; const auto& [inputs_embeds, adapter] : sequences) {
        batch.sequences.push_back({static_cast<int>(batch.tokens.size()),
                                   end - position,
                                   position,
                                   {{3 * i + 2, 3 * i, 3 * i + 1}},
                                   0,
                                   inputs_embeds,
                                   adapter.empty() ? nullptr : chosen->pack_adapter(adapter)});
        for (int at = position; at < end; ++at) {
          batch.tokens.push_back(sequence[at]);
          if (graph_.encoder_nodes() > 0 && embeds_at(inputs_embeds, at) != nullptr) continue;
          batch.logit_rows.push_back(static_cast<int>(batch.tokens.size()) - 1);
          wanted.push_back(&tables[i][at]);
        }
        ++i;
      }
      for (auto row = runner->run(batch).begin(); std::vector<double> * place : wanted) {
        place->assign(row, row + runner->vocab_size());
        row += runner->vocab_size();
      }
      position = end;
    }
    for (int i = 0; i < count; ++i)
      EXPECT_LT(largest_difference(tables[i], interpret(graph_, sequence, false, sequences[i])), bound) << i;
  }
};

TEST_F(InputsEmbeds, MergeEmbeddingsAndMRope) {
  using enum op::MRope::Axis;
  graph_.add(op::Concat{},
             {graph_.add(op::MergeEmbeddings{}, {input(kWidth)}),
              graph_.add(op::MRope{{{1, 0.5F, 0.1F, 0.01F}, 1.5F}, {kTime, kRow, kColumn, kRow}})});
  expect_right({{{embeds(5, 30, 10), embeds(35, 12, 2), embeds(60, 3)}}, {}}, {3, 50, kLength}, 1e-6);
}

TEST_F(InputsEmbeds, AttendBidirectionallyWithinAWindowOrARadius) {
  const Value windowed = attend(graph_.add_cache({2, kWidth / 2}), AttentionMask::kBidirectional, 6);
  graph_.add(op::Add{}, {windowed, attend(0, AttentionMask::kBidirectional)});
  expect_right({{{embeds(0, kLength)}}}, {kLength}, 5e-3);
  graph_ = {};
  attend(graph_.add_cache({2, kWidth / 2, 20}), AttentionMask::kBidirectional);
  expect_right({{{embeds(5, 40), embeds(52, 15)}}, {}}, {5, 50, kLength}, 4e-3);
}

TEST_F(InputsEmbeds, CrossAttentionAndDecoderSelfAttentionShareACache) {
  const int cache = graph_.add_cache({2, kWidth / 2});
  graph_.add(op::KvWrite{cache}, {graph_.add(op::InputEmbeds{0, kWidth}), input(kWidth)});
  graph_.end_encoder();
  const Value own = attend(cache, AttentionMask::kDecoderSelfAttention);
  graph_.add(op::Add{}, {own, graph_.add(op::MaskedAttention{{cache, 0.3F}, AttentionMask::kCrossAttention},
                                         {input(2 * kWidth)})});
  expect_right({{{embeds(0, 45)}}, {{embeds(0, 7)}}}, {47, 48, 49, 50, kLength}, 5e-3);
}

TEST_F(InputsEmbeds, EachSequenceHasItsOwnAdapter) {
  const Value x = input(37);
  const Value y = graph_.add(op::Lora{1}, {input(70), x});
  graph_.add(op::Add{}, {graph_.add(op::Lora{0}, {y, y}), y});
  const SequenceInputs one{.adapter = {{weights(5, 70), weights(70, 5)}, {weights(19, 37), weights(70, 19)}}};
  const SequenceInputs other{.adapter = {{}, {weights(1, 37), weights(70, 1)}}};
  expect_right({one, {}, other}, {1, 2, 3, kLength}, 2e-5);
}

class Sampling : public OnCuda {
 protected:
  // Each request gets a row of its own, and must give what the host's sampler does.
  void expect_as_the_host(int width, const std::vector<SampleRow>& kinds, int draws) {
    const int rows = static_cast<int>(kinds.size()) * draws;
    // Logits in steps of a quarter have many ties.
    const std::vector<float> values = normal(4 * width, 2);
    graph_.add(op::Embed{matrix_of(4, width, [&](int row, int column) {
      const float value = values[row * width + column];
      return row == 3 ? (column == 7 ? NAN : value) : row == 2 ? std::round(4 * value) / 4 : value;
    })});
    const auto runner = backend()->compile(graph_, {rows, 1, rows, rows});
    StepInput input{tokens(rows, 3), {{0, rows}}, counting(rows)};
    input.tokens.back() = 3;
    const StepId step = runner->forward(input);
    std::vector<SampleRow> requests;
    for (int row = 0; row < rows; ++row) {
      requests.push_back(kinds[row % kinds.size()]);
      requests.back().row = requests.back().position = row;
    }
    const std::span<const float> before = runner->read_output(step, kMainOutput);
    std::vector<float> logits(before.begin(), before.end());
    const StepOutput found = runner->sample(step, requests).get();

    const StepId retained = runner->retain(step, 1);
    runner->forward({{0}, {{0, 1}}, {0}});
    SampleRow late = requests[1];
    late.row = 0;
    EXPECT_EQ(runner->sample(retained, {&late, 1}).get().front().token, found[1].token);
    EXPECT_THROW(runner->sample(step, requests), std::logic_error);

    ASSERT_TRUE(found.back().error);
    for (int row = 0; row + 1 < rows; ++row) {
      const Sample expected = Sampler().sample(std::span(logits).subspan(row * width, width), requests[row]);
      ASSERT_FALSE(found[row].error) << *found[row].error;
      ASSERT_EQ(found[row].token, expected.token) << "kind " << row % kinds.size();
      ASSERT_EQ(listed(found[row]), listed(expected)) << "kind " << row % kinds.size();
    }
  }

  static std::vector<std::tuple<Token, float, int>> listed(const Sample& sample) {
    std::vector<std::tuple<Token, float, int>> all;
    if (!sample.logprobs) return all;
    all.emplace_back(sample.logprobs->chosen.token, sample.logprobs->chosen.logprob,
                     sample.logprobs->chosen.rank);
    for (const auto& [token, logprob, rank] : sample.logprobs->top) all.emplace_back(token, logprob, rank);
    return all;
  }
};

TEST_F(Sampling, GivesTheHostsTokensAndLogprobs) {
  constexpr int kTokens = 1003;
  const std::vector<SamplingParams> params = {
      {.temperature = 0, .logprobs = 5},
      {.temperature = 0.7F, .seed = 1},
      {.temperature = 2, .top_k = 20, .seed = 2, .logprobs = 0},
      {.top_p = 0.3F, .seed = 3},
      {.temperature = 1.5F, .top_k = 300, .top_p = 0.8F, .min_p = 0.02F, .seed = 4},
      {.presence_penalty = 0.5F,
       .frequency_penalty = 0.3F,
       .repetition_penalty = 1.7F,
       .seed = 5,
       .logit_bias = {{3, 6}, {900, 5}},
       .stop_token_ids = {3, 3, 64},
       .min_tokens = 999,
       .logprobs = 32,
       .prompt_logprobs = 3},
      {.seed = 6, .logit_bias = {{3, 4}, {3, 4}}},
      {.seed = 7, .logprobs = 40}};
  TokenHistory history(params[5], tokens(300, kTokens));
  for (const Token token : tokens(600, kTokens)) history.add(token);
  const TokenHistory none({}, {});
  std::vector<uint32_t> half((kTokens + 31) / 32);
  for (uint32_t& word : half) word = random_();
  std::vector<uint32_t> only_stops(half.size());
  only_stops[0] = 1 << 3;
  only_stops[2] = 1;

  std::vector<SampleRow> kinds;
  for (const SamplingParams& each : params) {
    const TokenHistory* own = &each == &params[5] ? &history : &none;
    kinds.push_back({.params = &each, .history = own});
    kinds.push_back({.params = &each, .history = own, .grammar_bitmask = half});
  }
  kinds.push_back({.params = &params[5], .history = &history, .grammar_bitmask = only_stops});
  kinds.push_back({.params = &params[2], .history = &none, .grammar_bitmask = only_stops});
  kinds.push_back(
      {.params = &params[1], .history = &none, .logits_processor = [](auto row) { row[5] = 99; }});
  kinds.push_back({.mode = SampleRow::Mode::kDraft, .params = &params[4], .vocab_size = 130});
  kinds.push_back({.mode = SampleRow::Mode::kScore, .params = &params[5], .token = 1002});
  expect_as_the_host(kTokens, kinds, 5);
}

TEST_F(Sampling, TakesTheLargestVocabularies) {
  const SamplingParams plain{.seed = 1};
  const SamplingParams nucleus{.top_k = 64, .top_p = 0.95F, .seed = 2, .logprobs = 2};
  const TokenHistory none({}, {});
  const SampleRow first{.params = &plain, .history = &none};
  expect_as_the_host(262144, {first, first, {.params = &nucleus, .history = &none}, first}, 1);
}

}  // namespace
}  // namespace sluice::test
