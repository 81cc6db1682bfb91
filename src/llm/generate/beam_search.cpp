#include "llm/generate/beam_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "base/current_error.h"

namespace sluice::llm {
namespace {

using engine::Finish;

// A beam is its last token, in a tree whose root is the prompt.
struct Node {
  int parent = -1;
  int length = 0;
  double logprob = 0;  // cumulative
  PositionLogprobs last;
};

// Once the first step is submitted, only the engine's thread touches it.
class BeamSearch final : public std::enable_shared_from_this<BeamSearch> {
 public:
  BeamSearch(std::shared_ptr<SequenceGroup> group, size_t first, std::vector<engine::Request> choices,
             BeamOptions options)
      : group_(std::move(group)),
        first_(first),
        choices_(std::move(choices)),
        sampling_(choices_.front().sampling),
        options_(std::move(options)) {}

  void submit_step();

 private:
  class StepListener;

  std::vector<int> path_to(int node) const;
  engine::Request step_request(size_t beam);
  double score(double logprob, int length) const;
  void keep_best(std::vector<int>& nodes) const;
  void extend_beams();
  bool is_settled() const;
  void end_step();
  void deliver(size_t choice, int node);

  const std::shared_ptr<SequenceGroup> group_;
  const size_t first_;
  const std::vector<engine::Request> choices_;
  const SamplingParams& sampling_;
  const BeamOptions options_;

  std::vector<Node> nodes_ = {{}};
  std::vector<int> beams_ = {0};
  std::vector<int> completed_;
  std::vector<PositionLogprobs> next_tokens_;  // for each of `beams_`
  size_t open_ = 0;
  int steps_ = 0;
  std::optional<engine::Outcome> interruption_;
};

class BeamSearch::StepListener final : public engine::Listener {
 public:
  StepListener(std::shared_ptr<BeamSearch> search, size_t beam) : search_(std::move(search)), beam_(beam) {}

  void on_start() override {
    if (search_->steps_ > 0) return;
    for (const engine::Request& choice : search_->choices_) choice.listener->on_start();
  }

  void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) override {
    if (search_->steps_ > 0) return;
    for (const engine::Request& choice : search_->choices_)
      choice.listener->on_prompt(cached_tokens, logprobs);
  }

  bool on_token(Token /*token*/, std::optional<PositionLogprobs> logprobs) override {
    search_->next_tokens_[beam_] = std::move(logprobs.value());
    return true;
  }

  void on_finish(const engine::Outcome& outcome) override {
    if (outcome.finish == Finish::kCancelled || outcome.finish == Finish::kFailed)
      search_->interruption_ = outcome;
    if (--search_->open_ == 0) search_->end_step();
  }

 private:
  std::shared_ptr<BeamSearch> search_;
  size_t beam_;
};

std::vector<int> BeamSearch::path_to(int node) const {
  std::vector<int> path(nodes_[node].length);
  for (; node > 0; node = nodes_[node].parent) path[nodes_[node].length - 1] = node;
  return path;
}

engine::Request BeamSearch::step_request(size_t beam) {
  engine::Request request = choices_.front();
  for (const int node : path_to(beams_[beam])) request.prompt.push_back(nodes_[node].last.chosen.token);
  // With twice the width, enough candidates remain when some of them are stop tokens.
  request.sampling = {.temperature = 0,
                      .max_tokens = std::min(*sampling_.max_tokens, 1),
                      .logprobs = std::max<int>(2 * options_.width, sampling_.logprobs.value_or(0)),
                      .prompt_logprobs = steps_ == 0 ? sampling_.prompt_logprobs : std::nullopt,
                      .logprob_token_ids = sampling_.allowed_token_ids};
  const auto tokens = std::span(request.prompt).subspan(choices_.front().prompt.size());
  request.guide = options_.make_guide ? options_.make_guide(tokens) : nullptr;
  request.listener = std::make_shared<StepListener>(shared_from_this(), beam);
  return request;
}

void BeamSearch::submit_step() {
  const size_t count = beams_.size();
  next_tokens_.assign(count, {});
  open_ = count;
  for (size_t beam = 0; beam < count; ++beam) {
    try {
      group_->submit(first_ + beam, step_request(beam));
    } catch (...) {
      interruption_ = {Finish::kFailed, current_error()};
      if (--open_ == 0) end_step();
    }
  }
}

// As in transformers, the length counts a stop token and not the prompt.
double BeamSearch::score(double logprob, int length) const {
  using Limits = std::numeric_limits<double>;
  return logprob /
         std::clamp(std::pow(std::max(length - options_.forced_tokens, 1), double{options_.length_penalty}),
                    Limits::min(), Limits::max());
}

void BeamSearch::keep_best(std::vector<int>& nodes) const {
  std::ranges::sort(nodes, {}, [&](int node) {
    return std::pair(-score(nodes_[node].logprob, nodes_[node].length), node);
  });
  nodes.resize(std::min(nodes.size(), options_.width));
}

void BeamSearch::extend_beams() {
  struct Candidate {
    double logprob;
    size_t beam;
    TokenLogprob token;
  };
  const auto add_node = [&](const Candidate& candidate) {
    const std::vector<TokenLogprob>& top = next_tokens_[candidate.beam].top;
    const auto shown = std::min<ptrdiff_t>(sampling_.logprobs.value_or(0), std::ssize(top));
    nodes_.push_back({beams_[candidate.beam],
                      steps_,
                      candidate.logprob,
                      {candidate.token, {top.begin(), top.begin() + shown}}});
    return static_cast<int>(nodes_.size()) - 1;
  };

  std::vector<Candidate> candidates;
  for (size_t beam = 0; beam < beams_.size(); ++beam) {
    const std::vector<TokenLogprob>& top = next_tokens_[beam].top;
    for (const TokenLogprob& token : std::span(top).first(std::min(top.size(), 2 * options_.width))) {
      if (token.logprob == -INFINITY) continue;
      const Candidate candidate{nodes_[beams_[beam]].logprob + token.logprob, beam, token};
      if (std::ranges::count(sampling_.stop_token_ids, token.token) == 0) {
        candidates.push_back(candidate);
      } else if (steps_ > sampling_.min_tokens) {
        completed_.push_back(add_node(candidate));
      }
    }
  }
  keep_best(completed_);
  std::ranges::sort(candidates, {},
                    [](const Candidate& of) { return std::tuple(-of.logprob, of.beam, of.token.token); });
  std::vector<int> beams(std::min(candidates.size(), options_.width));
  for (size_t index = 0; index < beams.size(); ++index) beams[index] = add_node(candidates[index]);
  beams_ = std::move(beams);
}

// True once no beam can overtake a completed one, even if all of its further tokens were certain.
bool BeamSearch::is_settled() const {
  if (beams_.empty() || steps_ >= *sampling_.max_tokens) return true;
  if (completed_.size() < options_.width) return false;
  const Node& worst = nodes_[completed_.back()];
  const bool may_gain = options_.length_penalty > 0 && !options_.stops_early;
  return score(nodes_[beams_.front()].logprob, may_gain ? *sampling_.max_tokens : steps_) <
         score(worst.logprob, worst.length);
}

void BeamSearch::end_step() {
  if (!interruption_) {
    ++steps_;
    extend_beams();
    if (!is_settled()) return submit_step();
  }
  completed_.insert(completed_.end(), beams_.begin(), beams_.end());
  keep_best(completed_);
  // Few allowed tokens can leave fewer beams than choices. The rest are empty.
  for (size_t choice = 0; choice < choices_.size(); ++choice)
    deliver(choice, choice < completed_.size() ? completed_[choice] : 0);
}

void BeamSearch::deliver(size_t choice, int node) {
  const engine::Request& request = choices_[choice];
  engine::Outcome outcome = interruption_.value_or(engine::Outcome{Finish::kLength});
  try {
    for (const int step : path_to(node)) {
      const PositionLogprobs& position = nodes_[step].last;
      const Verdict verdict = request.guide->accept(position.chosen.token);
      request.listener->on_token(position.chosen.token,
                                 sampling_.logprobs ? std::optional(position) : std::nullopt);
      if (verdict == Verdict::kGoOn) continue;
      if (!interruption_) outcome = {Finish::kStop};
      break;
    }
  } catch (...) {
    outcome = {Finish::kFailed, current_error()};
  }
  request.listener->on_finish(outcome);
}

}  // namespace

void start_beam_search(std::shared_ptr<SequenceGroup> group, size_t first,
                       std::vector<engine::Request> choices, BeamOptions options) {
  std::vector<Token>& allowed = choices.front().sampling.allowed_token_ids;
  std::ranges::sort(allowed);
  allowed.erase(std::unique(allowed.begin(), allowed.end()), allowed.end());
  std::make_shared<BeamSearch>(std::move(group), first, std::move(choices), std::move(options))
      ->submit_step();
}

}  // namespace sluice::llm
