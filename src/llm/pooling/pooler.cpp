#include "llm/pooling/pooler.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "llm/pooling/reduction.h"
#include "llm/validation/checks.h"
#include "llm/validation/requests.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

using models::Reduction;
using Finish = models::PoolingRules::Finish;
using Output = models::PoolingRules::Output;

// In one reply. As JSON they take some 400 MB.
constexpr int64_t kMaxValues = int64_t{1} << 25;
// Of one request, since padding makes a whole context of each byte of input.
constexpr size_t kMaxPaddedTokens = size_t{1} << 22;

PoolingTask usual_task_of(const models::PoolingRules& rules) {
  return rules.output == Output::kEmbedding ? PoolingTask::kEmbed
         : rules.output == Output::kClasses ? PoolingTask::kClassify
                                            : PoolingTask::kTokenClassify;
}

bool has_task(const models::PoolingRules& rules, PoolingTask task) {
  const PoolingTask usual = usual_task_of(rules);
  if (task == PoolingTask::kScore)
    return usual == PoolingTask::kEmbed || (usual == PoolingTask::kClassify && rules.labels.size() == 1);
  return task == usual || (task == PoolingTask::kTokenEmbed && usual == PoolingTask::kEmbed);
}

std::string_view task_name(PoolingTask task) { return kPoolingTasks.at(static_cast<size_t>(task)).second; }

bool is_by_token(PoolingTask task) {
  return task == PoolingTask::kTokenEmbed || task == PoolingTask::kTokenClassify;
}

// What the sequences of one request share. After they are submitted, only the engine thread touches it.
struct PoolingState {
  std::shared_ptr<const PoolerOptions> model;
  Pooler::Done done;
  bool by_token = false;
  bool uses_head = false;
  Finish finish = Finish::kNone;
  size_t queries = 0;  // when scores are cosines: the number of queries, whose values come last
  std::vector<std::vector<size_t>> chunk_lengths;  // of each input, if inputs are embedded in chunks
  size_t open = 0;
  PoolingOutput result;
  std::string error;

  void add(size_t index, std::vector<float> row) {
    if (uses_head) row = model->head->run(std::move(row), 1);
    row.resize(result.width);
    if (result.late_chunks.empty()) apply_finish(finish, row);
    if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); }))
      error = "the model gave a number that is not finite";
    result.values[index].insert(result.values[index].end(), row.begin(), row.end());
  }

  void close() {
    if (--open > 0) return;
    if (queries > 0 && error.empty()) compare_with_queries();
    if (!chunk_lengths.empty() && error.empty()) average_chunks();
    if (!result.late_chunks.empty() && error.empty()) average_late_chunks();
    done(std::move(result), std::move(error));
  }

  // Each chunk counts by its tokens.
  void average_chunks() {
    std::vector<std::vector<float>> chunks = std::exchange(result.values, {});
    auto chunk = chunks.begin();
    for (const std::vector<size_t>& lengths : chunk_lengths) {
      if (lengths.size() == 1) {
        result.values.push_back(std::move(*chunk++));
        continue;
      }
      const auto total = static_cast<float>(std::reduce(lengths.begin(), lengths.end()));
      std::vector<float>& mean = result.values.emplace_back(result.width);
      for (const size_t length : lengths) {
        for (size_t at = 0; at < mean.size(); ++at)
          mean[at] += (*chunk)[at] * static_cast<float>(length) / total;
        ++chunk;
      }
      apply_finish(finish, mean);
    }
  }

  void average_late_chunks() {
    const size_t width = result.width;
    for (size_t index = 0; index < result.values.size(); ++index) {
      const std::vector<float> rows = std::exchange(result.values[index], {});
      for (const LateChunk& chunk : result.late_chunks[index]) {
        Reducer reducer({Reduction::kMean});
        for (int token = chunk.token_range.first; token < chunk.token_range.second; ++token)
          reducer.add(std::span(rows).subspan(token * width, width));
        std::vector<float> mean = reducer.result();
        apply_finish(finish, mean);
        result.values[index].insert(result.values[index].end(), mean.begin(), mean.end());
      }
    }
  }

  void compare_with_queries() {
    std::vector<std::vector<float>>& values = result.values;
    const size_t documents = values.size() - queries;
    for (size_t index = 0; index < documents; ++index)
      values[index] = {cosine(values[index], values[documents + index % queries])};
    values.resize(documents);
    result.width = 1;
  }
};

class PoolingListener final : public engine::Listener {
 public:
  PoolingListener(std::shared_ptr<PoolingState> state, size_t index)
      : state_(std::move(state)), index_(index), reducer_(state_->model->rules.reductions) {}

  void on_prompt(int /*cached_tokens*/, std::vector<PositionLogprobs> /*logprobs*/) override {
    if (!state_->by_token) state_->add(index_, reducer_.result());
  }

  void on_output(std::span<const float> row) override {
    if (state_->by_token) {
      state_->add(index_, {row.begin(), row.end()});
    } else {
      reducer_.add(row);
    }
  }

  bool on_token(Token /*token*/, std::optional<PositionLogprobs> /*logprobs*/) override { return true; }

  void on_finish(const engine::Outcome& outcome) override {
    if (outcome.finish == engine::Finish::kCancelled) state_->error = "the request was cancelled";
    if (outcome.finish == engine::Finish::kFailed) state_->error = outcome.error;
    state_->close();
  }

 private:
  std::shared_ptr<PoolingState> state_;
  size_t index_;
  Reducer reducer_;
};

// The last layer skips the rows that are not asked for.
engine::Outputs outputs_of(const PoolingState& state, int length) {
  const std::vector<Reduction>& reductions = state.model->rules.reductions;
  if (!state.by_token && reductions == std::vector{Reduction::kFirst}) return {0, 1};
  if (!state.by_token && reductions == std::vector{Reduction::kLast}) return {length - 1, 1};
  return {0, length};
}

InputEmbeds token_type_embeds(const PoolingPrompt& prompt, int segments) {
  const size_t rows = prompt.tokens.size();
  auto values = std::make_shared<std::vector<float>>(rows * segments);
  for (size_t row = 0; row < rows; ++row)
    (*values)[row * segments + (segments > 1 && row >= prompt.second_segment ? 1 : 0)] = 1;
  return {
      .rows = static_cast<int>(rows), .width = segments, .values = std::move(values), .bidirectional = true};
}

PoolingState plan(const std::shared_ptr<const PoolerOptions>& model, const PoolingRequest& pooling) {
  const models::PoolingRules& rules = model->rules;
  const bool embeds = rules.output == Output::kEmbedding;
  PoolingState state{.model = model, .by_token = is_by_token(pooling.task)};
  state.uses_head = model->head && pooling.task != PoolingTask::kTokenEmbed;
  state.queries = embeds ? pooling.queries.size() : 0;
  const std::optional<bool> activates =
      pooling.use_activation ? pooling.use_activation : model->use_activation;
  state.finish = activates == false    ? Finish::kNone
                 : activates && embeds ? Finish::kUnitLength
                                       : rules.finish;

  const int parts = state.by_token ? 1 : static_cast<int>(rules.reductions.size());
  const int width = state.uses_head ? model->head->width() : model->hidden_width * parts;
  const std::optional<int> dimensions = pooling.dimensions ? pooling.dimensions : model->dimensions;
  if (dimensions > width || (pooling.dimensions && !embeds)) {
    throw RequestError("dimensions",
                       embeds ? fmt::format("dimensions must be at most {}, but is {}", width, *dimensions)
                              : "dimensions cannot be given to a classifier");
  }
  state.result.width = embeds ? dimensions.value_or(width) : width;
  return state;
}

}  // namespace

PoolingJob::~PoolingJob() {
  for (const engine::RequestId id : ids_) engine_.cancel(id);
}

Pooler::Pooler(const InputProcessor& inputs, RequestQueue& queue, PoolerOptions options)
    : queue_(queue),
      options_(std::make_shared<PoolerOptions>(std::move(options))),
      prompts_(inputs, options_->rules) {
  if (!supports(default_task()) || default_task() == PoolingTask::kScore) {
    throw ConfigError(
        fmt::format("--pooler-config.task must be one that the model has, such as {}, but is {}",
                    task_name(usual_task()), quote(options_->task)));
  }
}

// kScore stands for a name that /pooling does not have.
PoolingTask Pooler::default_task() const {
  if (options_->task.empty()) return usual_task();
  const auto* found =
      std::ranges::find_if(kPoolingTasks, [&](const auto& task) { return task.second == options_->task; });
  return found == kPoolingTasks.end() ? PoolingTask::kScore : found->first;
}

PoolingTask Pooler::usual_task() const { return usual_task_of(options_->rules); }

bool Pooler::supports(PoolingTask task) const { return has_task(options_->rules, task); }

std::vector<std::string> pooling_tasks(const models::PoolingRules& rules) {
  std::vector<std::string> tasks;
  for (const auto& [task, name] : kPoolingTasks) {
    if (has_task(rules, task))
      tasks.emplace(task == usual_task_of(rules) ? tasks.begin() : tasks.end(), name);
  }
  return tasks;
}

std::vector<PoolingPrompt> Pooler::prompts_of(const PoolingRequest& pooling) const {
  const bool is_cross_encoder = pooling.task == PoolingTask::kScore && usual_task() == PoolingTask::kClassify;
  std::vector<PoolingPrompt> prompts;
  prompts.reserve(pooling.inputs.size() + pooling.queries.size());
  if (is_cross_encoder && prompts_.has_score_template()) {
    for (const PoolingInput& input : pooling.inputs) {
      const PoolingInput& query = pooling.queries[prompts.size() % pooling.queries.size()];
      prompts.push_back(prompts_.templated_pair(query, input, pooling));
    }
    return prompts;
  }
  if (is_cross_encoder) {
    std::vector<std::vector<Token>> queries;
    queries.reserve(pooling.queries.size());
    for (const PoolingInput& query : pooling.queries)
      queries.push_back(prompts_.text_tokens(query, pooling.truncation));
    for (const PoolingInput& input : pooling.inputs)
      prompts.push_back(prompts_.pair(queries[prompts.size() % queries.size()], input, pooling.truncation));
    return prompts;
  }
  for (const PoolingInput& input : pooling.inputs)
    prompts.push_back(prompts_.single(input, pooling.truncation));
  for (const PoolingInput& query : pooling.queries)
    prompts.push_back(prompts_.single(query, pooling.truncation));
  return prompts;
}

void Pooler::pad(std::vector<PoolingPrompt>& prompts, const PoolingRequest& pooling) const {
  if (!options_->pad_token) refuse("padding", "do_not_pad, as the tokenizer has no pad token", "max_length");
  size_t length = prompts_.context();
  if (pooling.truncation.tokens > 0) length = std::min<size_t>(length, pooling.truncation.tokens);
  const size_t total = length * (pooling.inputs.size() + pooling.queries.size());
  if (total > kMaxPaddedTokens) {
    throw RequestError(
        "padding", fmt::format("padding would give {} tokens, but the limit is {}", total, kMaxPaddedTokens));
  }
  for (PoolingPrompt& prompt : prompts) prompt.tokens.resize(length, *options_->pad_token);
}

std::unique_ptr<PoolingJob> Pooler::start(const PoolingRequest& pooling, Done done) const {
  validate(pooling);
  if (!supports(pooling.task)) {
    refuse("task", fmt::format("one that the model has, such as {}", task_name(usual_task())),
           task_name(pooling.task));
  }
  const auto state = std::make_shared<PoolingState>(plan(options_, pooling));
  queue_.check_room(static_cast<int>(pooling.inputs.size() + state->queries));
  std::vector<PoolingPrompt> prompts;
  if (options_->max_embed_len > 0 && pooling.task == PoolingTask::kEmbed) {
    for (const PoolingInput& input : pooling.inputs) {
      std::vector<size_t>& lengths = state->chunk_lengths.emplace_back();
      std::vector<PoolingPrompt> chunks = prompts_.chunks(input, pooling.truncation, options_->max_embed_len);
      if (pooling.pads && chunks.size() == 1) pad(chunks, pooling);
      for (PoolingPrompt& chunk : chunks) {
        lengths.push_back(chunk.tokens.size());
        prompts.push_back(std::move(chunk));
      }
    }
    queue_.check_room(static_cast<int>(prompts.size()));
  } else {
    prompts = prompts_of(pooling);
    if (pooling.pads) pad(prompts, pooling);
  }
  PoolingOutput& result = state->result;
  for (size_t index = 0; pooling.late_chunk_size > 0 && index < prompts.size(); ++index) {
    const PoolingInput& input = pooling.inputs[index];
    result.late_chunks.push_back(prompts_.late_chunks(input, pooling.late_chunk_size));
    const std::vector<LateChunk>& chunks = result.late_chunks.back();
    if (chunks.empty() || chunks.back().token_range.second != std::ssize(prompts[index].tokens))
      throw RequestError(input.field, "the tokenizer's offsets do not match the tokens of " + input.field);
  }
  for (const PoolingPrompt& prompt : prompts) result.prompt_tokens += std::ssize(prompt.tokens);
  const int64_t values = result.width * (state->by_token ? result.prompt_tokens : std::ssize(prompts));
  if (values > kMaxValues) {
    throw RequestError(
        "input", fmt::format("input would give {} numbers, but the limit is {}; send it in parts", values,
                             kMaxValues));
  }
  result.values.resize(prompts.size());
  state->open = prompts.size();
  state->done = std::move(done);

  auto job = std::make_unique<PoolingJob>(queue_.engine());
  for (PoolingPrompt& prompt : prompts) {
    engine::Request request{.cache_salt = pooling.cache_salt,
                            .priority = pooling.priority,
                            .listener = std::make_shared<PoolingListener>(state, job->ids_.size()),
                            .outputs = outputs_of(*state, static_cast<int>(prompt.tokens.size()))};
    if (options_->rules.segments > 0)
      request.media.inputs_embeds = {token_type_embeds(prompt, options_->rules.segments)};
    request.prompt = std::move(prompt.tokens);
    request.sampling.max_tokens = 0;
    request.batch_index = static_cast<int>(job->ids_.size());
    job->ids_.push_back(queue_.submit_tracked(std::move(request)));
  }
  return job;
}

}  // namespace sluice::llm
