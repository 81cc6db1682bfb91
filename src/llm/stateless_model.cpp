#include "llm/stateless_model.h"

#include <numeric>

namespace sluice::llm {
namespace {

Limits limits_for(int max_rows) {
  return {.max_batch_tokens = max_rows,
          .max_sequences = 1,
          .max_logit_rows = max_rows,
          .max_context = max_rows,
          .blocks = {(max_rows + kBlockTokens - 1) / kBlockTokens}};
}

}  // namespace

StatelessModel::StatelessModel(const Backend& backend, const Graph& graph, int max_rows)
    : blocks_(limits_for(max_rows).blocks.front()), runner_(backend.compile(graph, limits_for(max_rows))) {
  std::iota(blocks_.begin(), blocks_.end(), 0);
}

size_t StatelessModel::bytes(const Backend& backend, const Graph& graph, int max_rows) {
  const Limits limits = limits_for(max_rows);
  const MemoryProfile profile = backend.profile(graph, limits);
  const size_t taken = profile.devices.empty() ? profile.weight_bytes + profile.working_bytes
                                               : profile.devices.front().taken_bytes;
  return taken + place_pools(profile.layout, limits).bytes;
}

std::vector<float> StatelessModel::run(std::vector<float> values, int rows) {
  const InputEmbeds embeds{.rows = rows,
                           .width = static_cast<int>(values.size() / rows),
                           .values = std::make_shared<std::vector<float>>(std::move(values)),
                           .bidirectional = true};
  StepInput input{.tokens = std::vector<Token>(rows),
                  .sequences = {{.rows = rows, .block_tables = {blocks_}, .inputs_embeds = {embeds}}},
                  .logit_rows = std::vector<int>(rows)};
  std::iota(input.logit_rows.begin(), input.logit_rows.end(), 0);
  const std::span<const float> results = runner_->run(std::move(input));
  return {results.begin(), results.end()};
}

}  // namespace sluice::llm
