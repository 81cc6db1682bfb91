// Random weights, and a way to run sequences through a compiled graph.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "backend/interpreter.h"
#include "backends/cpu/backend.h"

namespace sluice::test {

class RowsMatrix final : public Matrix {
 public:
  RowsMatrix(int rows, int columns, const Encoding& encoding);
  void read_row(int row, EncodedRow& out) const override { out = encoded[row]; }
  void release_rows(int, int) const override {}

  std::vector<EncodedRow> encoded;
};

MatrixPtr matrix_of(int rows, int columns, const std::function<float(int row, int column)>& weight);

std::vector<Token> counting(int count);

struct CpuOptions {
  int threads = 2;
  Precision precision;
  std::string instruction_set;

  cpu::CpuBackend backend() const {
    return {precision, std::make_shared<ThreadPool>(threads), instruction_set};
  }
};

// Gives each sequence its own blocks, in shuffled order, and its own state slot.
class Harness {
 public:
  struct Chunk {
    int sequence;
    int rows;
    // A draft follows the rows: this many of the sequence's next tokens, and then some wrong ones.
    int accepted = 0;
    int rejected = 0;
  };

  // The limits that it is given have one pool's size, which is meant for all.
  using Compile = std::function<std::unique_ptr<ModelRunner>(Limits)>;

  Harness(const Graph& graph, const CpuOptions& options, std::vector<std::vector<Token>> sequences);
  // Only one block in `spread` is used.
  Harness(const Compile& compile, std::vector<std::vector<Token>> sequences, int spread = 1);

  // Runs the next tokens of these sequences as one batch. Only positions that `logit_period` divides get
  // logits.
  void step(const std::vector<Chunk>& chunks, int logit_period = 1);
  // From now on, this named output stands for the logits.
  void read_instead(std::string output) { output_ = std::move(output); }
  // Runs a sequence from its start to its end, over whatever its blocks and slot hold.
  const Table& run(int sequence, int chunk_rows);

  int rows_left(int sequence) const;
  const Table& logits(int sequence) const { return logits_[sequence]; }
  ModelRunner& runner() { return *runner_; }
  // Moves a sequence to the spare blocks and slot, through the runner's read, write and copy calls.
  void relocate(int sequence);

 private:
  std::vector<std::vector<Token>> sequences_;
  std::vector<std::vector<BlockId>> blocks_;  // the last entry is spare, as in `slots_`
  std::vector<StateSlot> slots_;
  std::vector<Table> logits_;
  std::unique_ptr<ModelRunner> runner_;
  std::string output_{kMainOutput};
};

// The graph that ends at one of the named outputs.
Graph up_to_output(const Graph& graph, const std::string& name);

// Three sequences go through the graph together, with drafts that miss at random positions.
// Expects the same bits as each gives alone, without drafts.
void expect_exact_rollback(const std::function<Harness(std::vector<std::vector<Token>>)>& make_harness);

double largest_difference(const Table& a, const Table& b);

// The parameter names where the test runs.
class WithRandomWeights : public testing::TestWithParam<std::string> {
 protected:
  std::vector<float> normal(int count, float deviation = 1);
  std::vector<Token> tokens(int count, int vocabulary);
  // Uses every code, and keeps the product with unit inputs near unit size.
  std::shared_ptr<RowsMatrix> weights(int rows, int columns, const Encoding& encoding = {});
  // A new embedding, whose rows are standard normal.
  Value input(Graph& graph, int vocabulary, int width);

  // Each op that keeps a state, on an input of its own, with all their results side by side.
  Graph every_recurrent_op(int vocabulary);

  std::mt19937 random_{7};
};

// Runs once for each instruction set, and skips by name those that this CPU lacks.
class OnEachInstructionSet : public WithRandomWeights {
 protected:
  void SetUp() override;

  CpuOptions options(bool float32 = true, int threads = 2) const;
};

std::vector<std::string> all_instruction_sets();

#define SLUICE_ON_EACH_INSTRUCTION_SET(Suite)                                                     \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(::sluice::test::all_instruction_sets()), \
                           [](const auto& info) { return info.param; })

}  // namespace sluice::test
