#include "llm/stateless_model.h"

#include <numeric>

namespace sluice::llm {

StatelessModel::StatelessModel(const Backend& backend, const Graph& graph, int max_rows)
    : blocks_((max_rows + kBlockTokens - 1) / kBlockTokens),
      runner_(backend.compile(graph, {.max_batch_tokens = max_rows,
                                      .max_sequences = 1,
                                      .max_logit_rows = max_rows,
                                      .max_context = max_rows,
                                      .blocks = {static_cast<int>(blocks_.size())}})) {
  std::iota(blocks_.begin(), blocks_.end(), 0);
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
