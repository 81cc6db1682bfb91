// The ops that read a sequence's inputs_embeds or its adapter, against the interpreter.
#include <numeric>

#include "backend/harness.h"

namespace sluice::test {
namespace {

using AttentionMask = op::MaskedAttention::AttentionMask;

constexpr int kVocabulary = 50;
constexpr int kLength = 100;
constexpr int kBlocks = 4;
constexpr int kWidth = 24;

class InputsEmbeds : public OnEachInstructionSet {
 protected:
  Value input(int width = kWidth) { return OnEachInstructionSet::input(graph_, kVocabulary, width); }

  InputEmbeds embeds(int position, int rows, int grid_columns = 0) {
    return {position,     rows, kWidth, std::make_shared<std::vector<float>>(normal(rows * kWidth)),
            grid_columns, true};
  }

  Value attend(int cache, Value keys, Value values, AttentionMask mask = AttentionMask::kBidirectional) {
    graph_.add(op::KvWrite{cache}, {keys, values});
    return graph_.add(op::MaskedAttention{{cache, 0.3F}, mask}, {input(2 * kWidth)});
  }

  // Runs the sequences side by side, in steps that end at `ends`. Gives a table for each.
  std::vector<Table> run(const std::vector<SequenceInputs>& sequences, const std::vector<int>& ends) {
    const cpu::CpuBackend backend = options().backend();
    const auto count = static_cast<int>(sequences.size());
    const auto runner =
        backend.compile(graph_, {count * kLength, count, count * kLength, kLength, {count * kBlocks}});
    std::vector<BlockId> blocks(count * kBlocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::vector<Table> tables(count, Table(kLength));
    for (int position = 0; const int end : ends) {
      StepInput batch;
      std::vector<std::vector<double>*> wanted;

      for (int index = 0; index < count; ++index) {
        const SequenceInputs& inputs = sequences[index];

        batch.sequences.push_back(
            {static_cast<int>(batch.tokens.size()),
             end - position,
             position,
             {{blocks.begin() + index * kBlocks, blocks.begin() + (index + 1) * kBlocks}},
             0,
             inputs.inputs_embeds,
             inputs.adapter.empty() ? nullptr : backend.pack_adapter(inputs.adapter)});
        for (int at = position; at < end; ++at) {
          batch.tokens.push_back(tokens_[at]);
          if (graph_.encoder_nodes() > 0 && embeds_at(inputs.inputs_embeds, at) != nullptr) continue;
          batch.logit_rows.push_back(static_cast<int>(batch.tokens.size()) - 1);
          wanted.push_back(&tables[index][at]);
        }
      }
      auto row = runner->run(batch).begin();
      for (std::vector<double>* place : wanted) {
        place->assign(row, row + runner->vocab_size());
        row += runner->vocab_size();
      }
      position = end;
    }
    return tables;
  }

  // Each sequence is near the interpreter, and has the same bits alone in one step as in these among the
  // others.
  void expect_right(const std::vector<SequenceInputs>& sequences, const std::vector<int>& ends,
                    double bound) {
    const std::vector<Table> tables = run(sequences, ends);
    for (size_t index = 0; index < sequences.size(); ++index) {
      EXPECT_LT(largest_difference(tables[index], interpret(graph_, tokens_, false, sequences[index])),
                bound);
      EXPECT_EQ(largest_difference(tables[index], run({sequences[index]}, {kLength}).front()), 0);
    }
  }

  Graph graph_;
  std::vector<Token> tokens_ = tokens(kLength, kVocabulary);
};

TEST_P(InputsEmbeds, InputEmbedsAndClamp) {
  graph_.add(op::Clamp{-0.5F, 1}, {graph_.add(op::InputEmbeds{3, 19})});
  expect_right({{{embeds(0, 40), embeds(40, 60)}}}, {40, kLength}, 1e-9);
}

TEST_P(InputsEmbeds, MergeEmbeddings) {
  graph_.add(op::MergeEmbeddings{}, {input()});
  expect_right({{{embeds(5, 30), embeds(70, 2)}}, {}}, {3, 50, kLength}, 1e-6);
}

TEST_P(InputsEmbeds, BidirectionalWindowAndPositionBias) {
  const int cache = graph_.add_cache({1, kWidth});
  graph_.add(op::KvWrite{cache}, {input(), input()});
  graph_.add(op::MaskedAttention{.attention = {cache, 0.3F}, .radius = 9, .position_bias = normal(2 * 11)},
             {input(2 * kWidth)});
  expect_right({{{embeds(0, kLength)}}}, {kLength}, 5e-6);
}

TEST_P(InputsEmbeds, MRope) {
  using enum op::MRope::Axis;
  graph_.add(op::MRope{{{1, 0.5F, 0.1F, 0.01F}, 1.5F}, {kTime, kRow, kColumn, kRow}});
  expect_right({{{embeds(5, 30, 10), embeds(35, 12, 2), embeds(60, 3)}}, {}}, {3, 50, kLength}, 1e-6);
}

TEST_P(InputsEmbeds, EmbeddingsAttendBidirectionallyWithinAWindow) {
  attend(graph_.add_cache({2, kWidth / 2, 20}), input(), input());
  expect_right({{{embeds(5, 40), embeds(60, 35)}}, {}}, {5, 50, 97, kLength}, 1e-5);
}

TEST_P(InputsEmbeds, LayersShareACache) {
  const int cache = graph_.add_cache({2, kWidth / 2});
  const Value first = attend(cache, input(), input());
  graph_.add(op::Add{}, {first, attend(cache, input(), input())});
  expect_right({{{embeds(0, kLength)}}, {{embeds(0, kLength)}}}, {kLength}, 1e-5);
}

TEST_P(InputsEmbeds, CrossAttentionAndDecoderSelfAttentionShareACache) {
  const int cache = graph_.add_cache({2, kWidth / 2});
  graph_.add(op::KvWrite{cache}, {graph_.add(op::InputEmbeds{0, kWidth}), input()});
  graph_.end_encoder();
  const Value own = attend(cache, input(), input(), AttentionMask::kDecoderSelfAttention);
  graph_.add(op::Add{}, {own, graph_.add(op::MaskedAttention{{cache, 0.3F}, AttentionMask::kCrossAttention},
                                         {input(2 * kWidth)})});
  expect_right({{{embeds(0, 45)}}, {{embeds(0, 7)}}}, {47, 48, kLength}, 1e-5);
}

TEST_P(InputsEmbeds, EachSequenceHasItsOwnAdapter) {
  const Value x = input(37);
  const Value y = graph_.add(op::Lora{1}, {input(70), x});
  graph_.add(op::Add{}, {graph_.add(op::Lora{0}, {y, y}), y});
  const SequenceInputs one{.adapter = {{weights(5, 70), weights(70, 5)}, {weights(67, 37), weights(70, 67)}}};
  const SequenceInputs other{.adapter = {{}, {weights(1, 37), weights(70, 1)}}};
  expect_right({one, {}, other}, {1, 50, kLength}, 2e-5);
}

TEST_P(InputsEmbeds, AChunkMayNotEndInsideBidirectionalEmbeddings) {
  graph_.add(op::MergeEmbeddings{}, {input()});
  EXPECT_THROW(run({{{embeds(5, 30)}}}, {20}), std::out_of_range);
}

SLUICE_ON_EACH_INSTRUCTION_SET(InputsEmbeds);

}  // namespace
}  // namespace sluice::test
