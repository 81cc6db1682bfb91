#include "backends/cuda/host_experts.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "backends/cpu/backend.h"

namespace sluice::cuda {
namespace {

// No shard has an expert of this number.
constexpr float kElsewhere = -1;

bool are_alike(const Projection& a, const Projection& b) {
  if (!a.weight || !b.weight) return a.weight == b.weight;
  return a.weight->rows() == b.weight->rows() && a.weight->columns() == b.weight->columns() &&
         a.weight->encoding() == b.weight->encoding();
}

bool are_alike(const op::Experts& a, const op::Experts& b) {
  const auto settings = [](const op::Experts& moe) {
    return std::tuple(moe.gating.activation, moe.gating.limit, moe.gating.form, moe.weight_on_input);
  };
  const op::Experts::Expert& one = a.experts.back();
  const op::Experts::Expert& other = b.experts.back();
  return settings(a) == settings(b) && are_alike(one.gate, other.gate) && are_alike(one.up, other.up) &&
         are_alike(one.down, other.down);
}

Graph graph_of(HostExpertPlan::Group group) {
  const int width = group.moe.experts.front().up.weight->columns();
  group.moe.total_experts = static_cast<int>(group.moe.experts.size());
  Graph graph;
  const Value input = graph.add(op::InputEmbeds{0, width});
  const Value choices = graph.add(op::InputEmbeds{HostExpertPlan::choices_column(width), 2 * group.top_k});
  graph.add(std::move(group.moe), {input, choices});
  return graph;
}

Limits limits_for(int rows) {
  return {.max_batch_tokens = rows, .max_sequences = 1, .max_logit_rows = rows, .max_context = rows};
}

float* row_of(const Rows& rows, size_t row) {
  return reinterpret_cast<float*>(rows.data + row * rows.stride);
}

}  // namespace

int HostExpertPlan::add(const op::Experts& moe, int count, int top_k) {
  auto group = std::ranges::find_if(
      groups, [&](const Group& one) { return one.top_k == top_k && are_alike(one.moe, moe); });
  if (group == groups.end())
    group = groups.insert(group, {{.gating = moe.gating, .weight_on_input = moe.weight_on_input}, top_k});
  std::vector<op::Experts::Expert>& experts = group->moe.experts;
  layers.push_back({static_cast<int>(group - groups.begin()), static_cast<int>(moe.experts.size()) - count,
                    count, static_cast<int>(experts.size()), top_k});
  experts.insert(experts.end(), moe.experts.end() - count, moe.experts.end());
  return static_cast<int>(layers.size()) - 1;
}

MemoryProfile HostExpertPlan::profile(int max_rows, const Precision& precision,
                                      const std::shared_ptr<ThreadPool>& pool) const {
  MemoryProfile total;
  for (const Group& group : groups) {
    const Graph graph = graph_of(group);
    const MemoryProfile own = cpu::CpuBackend(precision, pool).profile(graph, limits_for(max_rows));
    total.weight_bytes += own.weight_bytes;
    total.working_bytes += own.working_bytes + sizeof(float) * max_rows * graph.nodes().back().width;
  }
  return total;
}

HostExperts::HostExperts(HostExpertPlan plan, int max_rows, const Precision& precision,
                         const std::shared_ptr<ThreadPool>& pool)
    : layers_(std::move(plan.layers)) {
  for (HostExpertPlan::Group& group : plan.groups)
    runners_.push_back(
        cpu::CpuBackend(precision, pool).compile(graph_of(std::move(group)), limits_for(max_rows)));
}

// Only the rows that chose one of these experts are computed.
void HostExperts::run(int layer, int rows, const Rows& input, const Rows& output) {
  const auto [group, first, count, first_in_group, top_k] = layers_[layer];
  ModelRunner& runner = *runners_[group];
  const size_t width = runner.vocab_size();
  const int choices_at = HostExpertPlan::choices_column(runner.vocab_size());
  const int input_width = choices_at + 2 * top_k;
  std::vector<int> wanted;
  inputs_->clear();
  for (int row = 0; row < rows; ++row) {
    float* values = row_of(input, row);
    bool is_wanted = false;
    for (float& expert : std::span(values + choices_at, top_k)) {
      const bool is_here = expert >= first && expert < first + count;
      expert = is_here ? expert - first + first_in_group : kElsewhere;
      is_wanted |= is_here;
    }
    if (is_wanted) {
      wanted.push_back(row);
      inputs_->insert(inputs_->end(), values, values + input_width);
    } else {
      std::fill_n(row_of(output, row), width, 0.0F);
    }
  }
  if (wanted.empty()) return;

  const int total = static_cast<int>(wanted.size());
  StepInput step{.tokens = std::vector<Token>(total),
                 .sequences = {{.rows = total, .inputs_embeds = {{0, total, input_width, inputs_}}}},
                 .logit_rows = std::vector<int>(total)};
  std::iota(step.logit_rows.begin(), step.logit_rows.end(), 0);
  const std::span<const float> results = runner.run(std::move(step));
  for (size_t i = 0; i < wanted.size(); ++i)
    std::copy_n(&results[i * width], width, row_of(output, wanted[i]));
}

}  // namespace sluice::cuda
