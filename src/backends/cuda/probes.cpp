#include "backends/cuda/probes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "backends/cuda/lowering.h"
#include "graph/numbers.h"
#include "graph/op_info.h"

namespace sluice::cuda {
namespace {

using Codes = Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

// The third step of one row replays a CUDA graph. GEMMs get each of their tiles, attention both of its own
// and two splits, and the delta rule a whole chunk.
const std::vector<int> kFewSteps = {5, 1, 1, 1};
const std::vector<int> kRecurrentSteps = {19, 1, 1, 1};
const std::vector<int> kGemmSteps = {1, 1, 1, 17, 65};
const std::vector<int> kAttentionSteps = {20, 240, 1, 1, 1};
constexpr int kGemmOutputs = 136;
constexpr int kGemmColumns = 512;

class RandomMatrix final : public Matrix {
 public:
  RandomMatrix(int rows, int columns, const Encoding& encoding)
      : Matrix(rows, columns, encoding), seed_(rows + columns) {}

  void read_row(int row, EncodedRow& out) const override {
    std::minstd_rand random(seed_ * 7919 + row * 104729 + 1);
    const float size = 1 / std::sqrt(static_cast<float>(columns()));
    const auto number = [&](float bound) { return bound * (static_cast<float>(random() % 4096) / 1024 - 2); };
    const auto fill = [&](std::vector<uint8_t>& bytes, int low, int count) {
      for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(low + random() / 7 % count);
    };
    const Codes codes = encoding().codes;
    const size_t bytes = encoding().code_bytes();
    if (encoding().is_plain()) {
      for (int i = 0; i < columns(); ++i) {
        const float value = number(size);
        const uint16_t half = codes == Codes::kF16 ? float_to_f16(value) : float_to_bf16(value);
        std::memcpy(&out.codes[i * bytes], bytes == 4 ? static_cast<const void*>(&value) : &half, bytes);
      }
      return;
    }
    const int count = codes == Codes::kUint8 || codes == Codes::kE4M3 ? 256
                      : codes == Codes::kUint6                        ? 64
                      : codes == Codes::kUint5                        ? 32
                                                                      : 16;
    fill(out.codes, 0, count);
    // Those that are floats are from a quarter to four.
    const SubBlockScales kind = encoding().sub_block_scales;
    const auto [low, choices] = kind == SubBlockScales::kE4M3   ? std::pair{0x28, 32}
                                : kind == SubBlockScales::kE8M0 ? std::pair{125, 5}
                                                                : std::pair{0, 256};
    fill(out.sub_block_scales, low, choices);
    fill(out.sub_block_offsets, low, choices);
    const float unit = kind == SubBlockScales::kInt8 ? size / 64 : size;
    for (float& scale : out.scales)
      scale = number(unit / (codes == Codes::kIq4 ? 64 : static_cast<float>(count) / 2));
    for (float& offset : out.offsets) offset = number(unit / 2);
  }

  void release_rows(int /*first*/, int /*count*/) const override {}

 private:
  unsigned seed_;
};

int total(const std::vector<int>& steps) { return std::accumulate(steps.begin(), steps.end(), 0); }

// `exact` ones are E4M3 numbers, which every cache holds without rounding.
Value random_input(Graph& graph, const std::vector<int>& steps, int width, bool exact = false) {
  std::mt19937 random(graph.nodes().size());
  std::normal_distribution<float> normal;
  std::vector<float> values(static_cast<size_t>(total(steps)) * width);
  for (float& value : values) value = exact ? e4m3_to_float(float_to_e4m3(normal(random))) : normal(random);
  return graph.add(op::Embed{float_matrix(total(steps), width, std::move(values))});
}

// Without what only says that some codes do not occur.
Encoding general(const Encoding& e) {
  return {e.codes, e.zero, e.group_size, false, e.sub_block_scales, e.sub_block_size, e.offsets};
}

std::string text_of(std::initializer_list<int> numbers) {
  std::string text;
  for (const int number : numbers) text += " " + std::to_string(number);
  return text;
}

class ProbeList {
 public:
  ProbeList(const Graph& model, const Precision& precision) : model_(model), precision_(precision) {}

  std::vector<Probe> run() && {
    add("Embed", kFewSteps, [](Graph& graph) { random_input(graph, kFewSteps, 100); });
    for (const Node& node : model_.nodes()) {
      if (info(node.op).is_row_wise()) add_same_op(node);
    }
    for (const Node& node : model_.nodes()) {
      for (const Projection* projection : projections_of(node.op)) add_gemms(projection->weight);
      if (const auto* embed = std::get_if<op::Embed>(&node.op)) add_embed(*embed->table);
    }
    for (const Node& node : model_.nodes()) {
      if (const auto* attention = std::get_if<op::Attention>(&node.op)) add_attention(*attention);
      if (const auto* masked = std::get_if<op::MaskedAttention>(&node.op)) add_attention(masked->attention);
      if (const auto* sparse = std::get_if<op::SparseAttention>(&node.op)) add_sparse_attention(*sparse);
      if (const auto* moe = std::get_if<op::Experts>(&node.op)) add_experts(*moe);
      if (const auto* ngrams = std::get_if<op::NgramEmbed>(&node.op)) {
        add_ngram_embed(*ngrams);
      } else if (info(node.op).has_state_slot()) {
        add_same_op(node);
      }
    }
    return std::move(probes_);
  }

 private:
  void add(std::string name, const std::vector<int>& steps, std::function<void(Graph&)> build) {
    if (precision_.float32) name += " in float32";
    if (std::ranges::count(probes_, name, &Probe::name) > 0) return;
    probes_.push_back({std::move(name),
                       [build = std::move(build)] {
                         Graph graph;
                         build(graph);
                         return graph;
                       },
                       steps});
  }

  // Unless it has matrices, or inputs that cannot be random.
  void add_same_op(const Node& node) {
    const Op& op = node.op;
    const bool is_given_experts = std::holds_alternative<op::TopKRouter>(op) && node.inputs.size() > 1;
    if (!projections_of(op).empty() || std::holds_alternative<op::Embed>(op) ||
        std::holds_alternative<op::InputEmbeds>(op) || is_given_experts || node.width == 0 ||
        node.width > kMaxBlockColumns)
      return;
    const bool has_state = info(op).has_state_slot();
    const std::vector<int>& steps = has_state ? kRecurrentSteps : kFewSteps;
    add(std::string(info(op).name) + (has_state ? text_of({node.width}) : ""), steps,
        [&node, &steps](Graph& graph) {
          std::vector<Value> inputs;
          inputs.reserve(node.inputs.size());
          for (const Value& input : node.inputs) inputs.push_back(random_input(graph, steps, input.width));
          graph.add(node.op, std::move(inputs));
        });
  }

  // The encoding, for a matrix of kGemmColumns, and its name.
  static std::pair<Encoding, std::string> shrunk(const Matrix& matrix) {
    Encoding encoding = general(matrix.encoding());
    if (encoding.group_size >= matrix.columns()) encoding.group_size = kGemmColumns;
    const Packing packing = choose_packing(matrix, false);
    return {encoding, std::string(format_name(packing.layout.format)) +
                          text_of({packing.layout.bytes, packing.layout.scale_shift, packing.layout.zero})};
  }

  void add_gemms(const MatrixPtr& weight) {
    add_gemm(*weight);
    if (precision_.quantization_bits == 0 || !weight->encoding().is_plain()) return;
    for (const int bits : {8, precision_.quantization_bits}) add_gemm(*quantized(weight, bits));
  }

  void add_gemm(const Matrix& weight) {
    const auto [encoding, name] = shrunk(weight);
    add("Linear " + (precision_.float32 ? "" : name), kGemmSteps, [encoding = encoding](Graph& graph) {
      graph.add(
          op::Linear{{random_matrix(kGemmOutputs, kGemmColumns, encoding), std::vector(kGemmOutputs, 0.5F)}},
          {random_input(graph, kGemmSteps, kGemmColumns)});
    });
  }

  void add_embed(const Matrix& table) {
    const auto [encoding, name] = shrunk(table);
    add("Embed " + name, {16}, [encoding = encoding](Graph& graph) {
      graph.add(op::Embed{random_matrix(16, kGemmColumns, encoding)});
    });
  }

  void add_attention(const op::Attention& attention) {
    KvCache cache = model_.caches()[attention.cache];
    cache.heads = 1;
    cache.window = 0;
    cache.chunked = false;
    const op::Attention small{0, 1 / std::sqrt(static_cast<float>(cache.head_dim)),
                              attention.sinks.empty() ? std::vector<float>() : std::vector{0.5F, 2.0F},
                              attention.soft_cap};
    add("Attention" + text_of({cache.head_dim, cache.value_dim, small.soft_cap != 0, precision_.fp8_cache}),
        kAttentionSteps, [cache, small](Graph& graph) {
          std::vector<Value> entries = {random_input(graph, kAttentionSteps, cache.head_dim, true)};
          if (cache.values == KvCache::Values::kSeparate)
            entries.push_back(random_input(graph, kAttentionSteps, cache.value_dim, true));
          graph.add(op::KvWrite{graph.add_cache(cache)}, std::move(entries));
          graph.add(small, {random_input(graph, kAttentionSteps, 2 * cache.head_dim)});
        });
  }

  // The indexer's inputs are exact, so the CPU chooses the same entries.
  void add_sparse_attention(const op::SparseAttention& sparse) {
    add("SparseAttention" + text_of({precision_.fp8_cache}), kGemmSteps,
        [block_size = sparse.block_size](Graph& graph) {
          const auto exact = [&](int width) { return random_input(graph, kGemmSteps, width, true); };
          const int keys = graph.add_cache(
              {.heads = 1, .head_dim = 16, .values = KvCache::Values::kNone, .compress_ratio = block_size});
          const int cache = graph.add_cache({1, 48});
          graph.add(op::KvWrite{keys}, {exact(16)});
          graph.add(op::KvWrite{cache}, {exact(48), exact(48)});
          const Value chosen = graph.add(op::Indexer{keys, 3}, {exact(16)});
          graph.add(op::SparseAttention{{cache, 0.15F}, block_size}, {exact(96), chosen});
        });
  }

  void add_ngram_embed(op::NgramEmbed ngrams) {
    constexpr int kRows = 13;
    ngrams.shards = {random_matrix(kRows, 16, {})};
    std::ranges::fill(ngrams.head_sizes, kRows);
    std::ranges::fill(ngrams.head_offsets, 0);
    add("NgramEmbed", kFewSteps, [ngrams = std::move(ngrams)](Graph& graph) { graph.add(ngrams); });
  }

  void add_experts(const op::Experts& moe) {
    add("Experts", kGemmSteps, [gating = moe.gating](Graph& graph) {
      op::Experts small{.gating = gating};
      for (int i = 0; i < 4; ++i) {
        // Each is a different part of the same random rows.
        const auto part = [i](int which) {
          return Projection{slice_rows(random_matrix(12 * 64, 64, {Codes::kBF16}), (3 * i + which) * 64, 64)};
        };
        small.experts.push_back({part(0), part(1), part(2)});
      }
      const Value input = random_input(graph, kGemmSteps, 64);
      graph.add(std::move(small),
                {input, graph.add(op::TopKRouter{2}, {random_input(graph, kGemmSteps, 4)})});
    });
  }

  const Graph& model_;
  const Precision& precision_;
  std::vector<Probe> probes_;
};

}  // namespace

std::vector<Probe> probes_for(const Graph& model, const Precision& precision) {
  return ProbeList(model, precision).run();
}

MatrixPtr random_matrix(int rows, int columns, const Encoding& encoding) {
  return std::make_shared<RandomMatrix>(rows, columns, encoding);
}

}  // namespace sluice::cuda
