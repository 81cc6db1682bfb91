#include "service/given_rows.h"

#include <numeric>

namespace sluice::service {

GivenRowsProgram::GivenRowsProgram(const Graph& graph, int max_rows, const Compile& compile)
    : pages_((max_rows + kBlockTokens - 1) / kBlockTokens),
      program_(compile(graph, {.max_batch_tokens = max_rows,
                               .max_sequences = 1,
                               .max_logit_rows = max_rows,
                               .max_context = max_rows,
                               .blocks = {static_cast<int>(pages_.size())}})) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

std::vector<float> GivenRowsProgram::run(std::vector<float> values, int rows) {
  const InputEmbeds span{.rows = rows,
                         .width = static_cast<int>(values.size() / rows),
                         .values = std::make_shared<std::vector<float>>(std::move(values)),
                         .bidirectional = true};
  StepInput batch{.tokens = std::vector<Token>(rows),
                  .sequences = {{.rows = rows, .block_tables = {pages_}, .inputs_embeds = {span}}},
                  .logit_rows = std::vector<int>(rows)};
  std::iota(batch.logit_rows.begin(), batch.logit_rows.end(), 0);
  const std::span<const float> results = program_->run(batch);
  return {results.begin(), results.end()};
}

}  // namespace sluice::service
