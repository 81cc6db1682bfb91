// Prints a draft head's logits, so that the Python tests can compare them with a reference.
//
//   draft_head_probe cpu|cuda|ranks MODEL HEAD TOKEN...
//
// HEAD is empty for the model's own. Each line of output is a draft token and the logits that it was drawn
// from: three for the tokens, and three after a prefix hit, for which all but the first 38 are reversed.
#include <algorithm>
#include <iostream>
#include <string>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "engine/spec_decode/head_drafter.h"
#include "models/model.h"

namespace sluice {
namespace {

using namespace engine;

constexpr int kContext = 256;
constexpr int kChunkRows = 23;
constexpr int kSharedTokens = 38;
constexpr int kDraftTokens = 3;

class Ignoring final : public Listener {
  void on_prompt(int, std::vector<PositionLogprobs>) override {}
  bool on_token(Token, std::optional<PositionLogprobs>) override { return true; }
  void on_finish(const Outcome&) override {}
};

class Probe {
 public:
  Probe(ModelRunner& runner, bool has_cache)
      : runner_(runner), cache_(runner, true), drafter_(runner, cache_, has_cache) {}

  // The last three tokens come as a decoding sequence's do: a token, a draft that is partly right, a token.
  void run(RequestId id, const std::vector<Token>& tokens) {
    Request request{.prompt = tokens, .listener = std::make_shared<Ignoring>()};
    request.sampling.temperature = 0;
    Sequence sequence(id, std::move(request), runner_.vocab_size(), kContext, 0);
    const int prompt = sequence.length() - 3;
    const std::vector<int> hints = {kSharedTokens};
    const CacheRequest lookup{"", sequence.tokens, hints.front(), prompt, hints};
    sequence.blocks = cache_.open(lookup, cache_.match(lookup));
    if (sequence.blocks.position != (id == 1 ? 0 : hints.front()))
      throw std::logic_error("the prefix hit is not as planned");
    while (sequence.blocks.position < prompt)
      step({&sequence,
            cache_.chunk_rows(sequence.blocks, std::min(kChunkRows, prompt - sequence.blocks.position))});
    // Rejected tokens would stay in a recurrent state, which this program does not roll back.
    std::vector<Token> draft = {tokens[prompt + 1], 5, 6};
    draft.resize(cache_.spec().has_state() ? 1 : draft.size());
    step({.sequence = &sequence, .rows = 1, .draft = draft, .accepted = 1});

    cache_.slide(sequence.blocks);
    cache_.grow(sequence.blocks, 1 + kDraftTokens);
    for (int length = 1; length <= kDraftTokens; ++length) {
      ScheduledSequence scheduled{.sequence = &sequence, .rows = 1, .max_draft_tokens = length};
      drafter_.propose({&scheduled, 1});
      std::cout << scheduled.draft.at(length - 1);
      for (const float logit : runner_.draft_head()->read_output(drafter_.last_pass(), kMainOutput))
        std::cout << ' ' << logit;
      std::cout << '\n';
    }
    cache_.close(sequence.blocks, sequence.tokens, true);
  }

 private:
  void step(ScheduledSequence scheduled) {
    Sequence& sequence = *scheduled.sequence;
    const auto first = sequence.tokens.begin() + sequence.blocks.position;
    StepInput input{.tokens = {first, first + scheduled.rows}};
    input.tokens.insert(input.tokens.end(), scheduled.draft.begin(), scheduled.draft.end());
    const auto rows = static_cast<int>(input.tokens.size());
    cache_.slide(sequence.blocks);
    cache_.grow(sequence.blocks, rows);
    input.sequences = {cache_.step_sequence(sequence.blocks, 0, rows)};
    for (int row = 0; row < rows && !scheduled.draft.empty(); ++row) input.logit_rows.push_back(row);
    drafter_.before_forward({&scheduled, 1}, input);
    drafter_.observe(runner_.forward(std::move(input)), {&scheduled, 1});
    cache_.commit(sequence.blocks, sequence.tokens,
                  sequence.blocks.position + scheduled.rows + scheduled.accepted);
  }

  ModelRunner& runner_;
  Cache cache_;
  HeadDrafter drafter_;
};

// Several GPUs split the model by layers, or with "ranks" by tensor parallelism.
std::unique_ptr<Backend> make_backend(const std::string& device) {
  const Precision precision{.float32 = true};
  const auto pool = std::make_shared<ThreadPool>(1);
  if (device == "cpu") return std::make_unique<cpu::CpuBackend>(precision, pool);
  const std::vector<cuda::DeviceInfo> gpus = cuda::devices();
  const int ranks = device == "ranks" ? static_cast<int>(gpus.size()) : 1;
  return cuda::make_backend(precision, pool, gpus, {.ranks = ranks}, false);
}

void run(const std::vector<std::string>& arguments) {
  const models::Model model = models::load(
      arguments.at(2), {.context = kContext, .draft_head = models::DraftHeadOptions{arguments.at(3)}});
  if (!model.draft_head) throw std::runtime_error("there is no head: " + model.draft_head_error);
  const std::unique_ptr<Backend> backend = make_backend(arguments.at(1));
  Limits limits{kChunkRows, 2, kChunkRows, kContext, {}, 8};
  const MemoryProfile profile = backend->profile(model.draft_head->graph, limits);
  for (const std::string& note : profile.notes) std::cerr << note << '\n';
  if (!profile.has_draft_head) throw std::runtime_error("the backend leaves the head out");
  limits.blocks.resize(profile.layout.groups.size(), 24);
  const std::unique_ptr<ModelRunner> runner = backend->compile(model.draft_head->graph, limits);
  std::vector<Token> tokens;
  for (const std::string& token : std::span(arguments).subspan(4)) tokens.push_back(std::stoi(token));
  Probe probe(*runner, model.draft_head->has_cache);
  probe.run(1, tokens);
  std::ranges::reverse(tokens.begin() + kSharedTokens, tokens.end());
  probe.run(2, tokens);
}

}  // namespace
}  // namespace sluice

int main(int count, char** arguments) {
  try {
    sluice::run({arguments, arguments + count});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
