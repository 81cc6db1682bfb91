// Measures this machine's memory bandwidth and arithmetic peaks, and prints as JSON the tokens a second that
// they allow a model.
//
//   machine_limits MODEL THREADS SEQUENCESxROWS[@DEPTH]...
#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/backends.h"
#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/memory.h"
#include "base/thread_pool.h"
#include "command.h"
#include "models/model.h"
#include "shape.h"

namespace {

using namespace sluice;
using namespace sluice::bench;
using namespace sluice::cpu::native;

// Each is a second's worth, over all threads.
struct Peaks {
  double bytes = 0;
  double int8_products = 0;
  double fp32_products = 0;
  double bf16_products = 0;
  double attention_products = 0;
};

// The best of several runs of `work` units on each thread.
template <typename Body>
double best_rate(ThreadPool& pool, double work, const Body& body) {
  double best = 0;
  for (int run = 0; run < 15; ++run) {
    const auto start = Clock::now();
    pool.run_each(pool.size(), [&](int item, int) { body(item); });
    best = std::max(best, work * pool.size() / seconds_since(start));
  }
  return best;
}

double bandwidth(ThreadPool& pool) {
  const size_t stream_bytes =
      cpu::round_up((size_t{1} << 30) / pool.size() / cpu::kStreams, size_t{4096}) + 1088;
  const size_t thread_bytes = stream_bytes * cpu::kStreams;
  const cpu::Memory memory(thread_bytes * pool.size());
  std::memset(memory.data(), 1, thread_bytes * pool.size());
  return best_rate(pool, static_cast<double>(thread_bytes), [&](int item) {
    const uint8_t* data = memory.data() + item * thread_bytes;
    for (size_t at = 0; at < stream_bytes; at += sizeof(Words)) {
      SLUICE_UNROLL for (int stream = 0; stream < cpu::kStreams; ++stream) {
        auto words = read<Words>(data + stream * stream_bytes + at);
        pin(words);
      }
    }
  });
}

// Of `step`, which does `products` for each lane, in enough independent chains to hide its latency.
template <typename Step>
double arithmetic(ThreadPool& pool, int products, Step step) {
  constexpr int kChains = 12;
  constexpr int kRounds = 2'000'000;
  return best_rate(pool, 1.0 * kRounds * kChains * kLanes * products, [&](int) {
    Words sums[kChains] = {};
    Words operand{};
    for (int round = 0; round < kRounds; ++round) {
      SLUICE_UNROLL for (Words& sum : sums) {
        pin(operand);
        sum = step(sum, operand);
        pin(sum);
      }
    }
  });
}

Peaks measure(int threads) {
  ThreadPool pool(threads);
  Peaks peaks{.bytes = bandwidth(pool)};
  peaks.int8_products = arithmetic(pool, 4, [](Words sum, Words x) { return dot_step(sum, x, x); });
  peaks.bf16_products = peaks.fp32_products = arithmetic(pool, 1, [](Words sum, Words x) {
    return as<Words>(multiply_add(as<Floats>(x), as<Floats>(x), as<Floats>(sum)));
  });
  peaks.attention_products = peaks.fp32_products;
#ifdef SLUICE_INT16_DOT
  peaks.attention_products = arithmetic(pool, 2, [](Words sum, Words x) { return int16_dot(sum, x, x); });
#endif
#ifdef SLUICE_BF16_DOT
  peaks.bf16_products =
      arithmetic(pool, 2, [](Words sum, Words x) { return as<Words>(bf16_dot(as<Floats>(sum), x, x)); });
#endif
  return peaks;
}

// Each projection and attention takes as long as its bytes or its products need, whichever is longer. All
// else is free.
class StepTime {
 public:
  StepTime(const Peaks& peaks, const Shape& shape) : peaks_(peaks), shape_(shape) {}

  double of(const Graph& graph) const {
    const double rows = shape_.sequences * shape_.rows;
    double seconds = 0;
    for (const Node& node : graph.nodes()) {
      if (const auto* linear = std::get_if<op::Linear>(&node.op)) {
        seconds += projection(linear->projection, 1,
                              node.width == graph.nodes().back().width ? shape_.sequences : rows);
      } else if (const auto* op = std::get_if<op::Attention>(&node.op)) {
        seconds += attention(graph.caches()[op->cache], node.width);
      } else if (const auto* moe = std::get_if<op::Experts>(&node.op)) {
        const auto experts = static_cast<double>(moe->experts.size());
        const double top_k = node.inputs[1].width / 2.0;
        const double visited = experts * (1 - std::pow(1 - top_k / experts, rows));
        const auto& [gate, up, down] = moe->experts.front();
        for (const Projection* part : {&gate, &up, &down})
          if (part->weight) seconds += projection(*part, visited, rows * top_k);
      }
    }
    return seconds;
  }

 private:
  double projection(const Projection& projection, double reads, double rows) const {
    const Matrix& matrix = *projection.weight;
    Graph alone;
    alone.add(op::Linear{projection}, {alone.add(op::Embed{projection.weight})});
    const auto bytes = static_cast<double>(backend_->profile(alone, {}).weight_bytes);
    const Encoding::Codes codes = matrix.encoding().codes;
    const bool is_float = matrix.encoding().is_plain() || codes == Encoding::Codes::kE4M3;
    const double peak = codes == Encoding::Codes::kBF16 ? peaks_.bf16_products
                        : is_float                      ? peaks_.fp32_products
                                                        : peaks_.int8_products;
    return std::max(reads * bytes / peaks_.bytes, rows * matrix.rows() * matrix.columns() / peak);
  }

  double attention(const KvCache& cache, int width) const {
    const auto seen = [&](int row) {
      return std::min(shape_.depth + row + 1, cache.window == 0 ? INT_MAX : cache.window);
    };
    double pairs = 0;
    for (int row = 0; row < shape_.rows; ++row) pairs += seen(row);
    const double bytes = 4.0 * cache.heads * cache.head_dim * seen(shape_.rows - 1);
    return shape_.sequences * std::max(bytes / peaks_.bytes, 2 * pairs * width / peaks_.attention_products);
  }

  const Peaks& peaks_;
  const Shape& shape_;
  std::unique_ptr<Backend> backend_ = make_cpu_backend({}, std::make_shared<ThreadPool>(1));
};

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 3)
    throw std::invalid_argument("give a model, a thread count and at least one shape");
  const models::Model model = models::load(arguments[0]);
  const Peaks peaks = measure(std::stoi(arguments[1]));
  std::printf(R"({"bytes": %.4g, "int8_products": %.4g, "fp32_products": %.4g)", peaks.bytes,
              peaks.int8_products, peaks.fp32_products);
  for (size_t i = 2; i < arguments.size(); ++i) {
    const Shape shape(arguments[i]);
    std::printf(R"(, "%s": %.4g)", shape.name.c_str(),
                shape.sequences * shape.rows / StepTime(peaks, shape).of(model.graph));
  }
  std::printf("}\n");
}

}  // namespace

int main(int count, char** arguments) { return run_command(count, arguments, run); }
