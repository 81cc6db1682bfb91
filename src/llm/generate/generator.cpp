#include "llm/generate/generator.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/limits.h"
#include "base/log.h"
#include "llm/generate/beam_search.h"
#include "llm/generate/generate_stream.h"
#include "llm/generate/token_filter.h"
#include "llm/validation/checks.h"
#include "llm/validation/requests.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

constexpr size_t kTokensPerUnstreamedOutput = 64;
constexpr size_t kMaxCopiedBytes = size_t{16} << 20;

// Each choice has its own copy of these, which takes some ten times their size in memory.
size_t bytes_per_choice(const GenerateRequest& request, const Input& input) {
  size_t bytes = request.format.definition.size();
  for (const std::string& choice : request.format.choices) bytes += choice.size();
  for (const std::string& stop : request.sampling.stop) bytes += stop.size();
  for (const std::string& word : request.sampling.bad_words) bytes += word.size();
  bytes += request.sampling.allowed_token_ids.size();
  for (const std::vector<Token>& row : request.sampling.prompt_logprob_token_ids) bytes += 1 + row.size();
  if (const auto* conversation = std::get_if<Conversation>(&input)) {
    for (const Tool& tool : conversation->tools) bytes += tool.name.size() + tool.parameters.size();
  }
  return bytes;
}

void check_copies(const GenerateRequest& request, const Input& input, size_t prompt_tokens) {
  const size_t choices = request.inputs.size() * request.n;
  const size_t bytes = (choices - 1) * bytes_per_choice(request, input) + (request.n - 1) * prompt_tokens;
  if (bytes <= kMaxCopiedBytes) return;
  throw RequestError(
      request.n > 1 ? "n" : "prompt",
      fmt::format("{} choices would each repeat the prompt, tools, stop strings and output format: "
                  "{} bytes in all, but the limit is {}; ask for fewer at a time",
                  choices, bytes, kMaxCopiedBytes));
}

// `sampling` has its defaults.
void check_scores(const SamplingParams& sampling, int prompt_tokens) {
  check_integer("prompt_logprob_start", sampling.prompt_logprob_start, 0, prompt_tokens - 1);
  const int scored = prompt_tokens - 1 - sampling.prompt_logprob_start;
  if (const auto rows = std::ssize(sampling.prompt_logprob_token_ids); rows != 0 && rows != scored)
    refuse("prompt_logprob_token_ids", fmt::format("one row for each of the {} scored rows", scored),
           fmt::format("{} rows", rows));
  const bool is_bounded = *sampling.top_k > 0 && *sampling.top_k <= limits::kSamplingMaskTopK;
  if (sampling.return_sampling_mask && *sampling.temperature > 0 && !is_bounded)
    refuse("top_k", fmt::format("from 1 to {} with sampling masks", limits::kSamplingMaskTopK),
           std::to_string(*sampling.top_k));
}

std::shared_ptr<const TokenFilter> make_filter(const SamplingParams& sampling, const InputProcessor& inputs) {
  if (sampling.allowed_token_ids.empty() && sampling.bad_words.empty()) return nullptr;
  return std::make_shared<TokenFilter>(sampling, inputs.tokenizer(), inputs.vocab_size());
}

size_t max_log_bytes(const ObservabilityConfig& config) {
  return config.max_log_len ? *config.max_log_len : SIZE_MAX;
}

}  // namespace

Generator::Generator(const EngineArgs& args, const InputProcessor& inputs, RequestQueue& queue,
                     std::vector<Token> stop_tokens, const LoraRegistry* loras, Recorder* recorder)
    : args_(args),
      inputs_(inputs),
      queue_(queue),
      stop_tokens_(std::move(stop_tokens)),
      loras_(loras),
      recorder_(recorder),
      seeds_(args.model.seed.value_or(std::random_device()())) {}

void Generator::check(const GenerateRequest& request) const {
  if (args_.model.render_only)
    throw RequestError("model", "the model is loaded only to render, without its weights");
  validate(request);
  check_integer("data_parallel_rank", request.data_parallel_rank, 0);
  const SamplingParams& sampling = request.sampling;
  const int max_logprobs = args_.model.max_logprobs;
  for (const auto& [field, count] :
       {std::pair{"logprobs", sampling.logprobs}, std::pair{"prompt_logprobs", sampling.prompt_logprobs}}) {
    const int alternatives = count == -1 ? inputs_.vocab_size() : count.value_or(0);
    if (max_logprobs < 0 || alternatives <= max_logprobs) continue;
    throw RequestError(field, fmt::format("{} asks for {} alternatives, but the limit (--max-logprobs) is {}",
                                          field, alternatives, max_logprobs));
  }
  if (sampling.max_tokens && sampling.min_tokens > *sampling.max_tokens) {
    throw RequestError("min_tokens",
                       fmt::format("min_tokens must be at most max_tokens, which is {}, but is {}",
                                   *sampling.max_tokens, sampling.min_tokens));
  }
  inputs_.check_tokens(sampling.stop_token_ids, "stop_token_ids");
  inputs_.check_tokens(sampling.allowed_token_ids, "allowed_token_ids");
  inputs_.check_tokens(sampling.logprob_token_ids, "logprob_token_ids");
  for (const std::vector<Token>& row : sampling.prompt_logprob_token_ids) {
    for (const Token token : row) {
      if (token != -1) inputs_.check_tokens({&token, 1}, "prompt_logprob_token_ids");
    }
  }
  if (request.use_beam_search && !args_.observability.replay.empty())
    refuse("use_beam_search", "false with --replay, as a script has no alternatives", "true");
  for (const auto& bias : sampling.logit_bias) inputs_.check_tokens({&bias.first, 1}, "logit_bias");
  queue_.check_room(static_cast<int>(request.inputs.size()) * request.n);
}

LoraAdapter Generator::find_adapter(const std::string& name) const {
  if (name.empty()) return {};
  if (loras_ == nullptr) refuse("adapter", "empty without enable_lora", quote(name));
  return loras_->get(name);
}

std::shared_ptr<RequestState> Generator::make_state(const GenerateRequest& request,
                                                    SubmitOptions options) const {
  const std::shared_ptr<RequestState> state(
      new RequestState{.processor = inputs_.chat(),
                       .stat_logger = queue_.stat_logger(),
                       .recorder = recorder_,
                       .recorded = std::make_shared<RecordedRequest>(std::move(options.recorded)),
                       .on_finish = std::move(options.on_finish),
                       .wants_transcript = request.wants_transcript});
  state->adapter = request.adapter;
  state->finishes_with_token = request.finishes_with_token;
  state->caches_prompts = args_.cache.enable_prefix_caching && args_.observability.replay.empty();
  // Logprobs are matched with the text of their tokens, which takes an output for each.
  state->tokens_per_output = options.streamed || request.sampling.logprobs
                                 ? request.stream_interval.value_or(args_.scheduler.stream_interval)
                                 : kTokensPerUnstreamedOutput;
  if (args_.observability.enable_log_outputs) state->logged_output_bytes = max_log_bytes(args_.observability);
  return state;
}

engine::Request Generator::make_engine_request(const GenerateRequest& request, const Prompt& prompt,
                                               int index) {
  SamplingParams sampling = inputs_.resolve(request.sampling, prompt.tokens.size());
  check_scores(sampling, static_cast<int>(prompt.tokens.size()));
  if (!sampling.seed) {
    const std::lock_guard lock(seeds_mutex_);
    sampling.seed = seeds_();
  }
  *sampling.seed += index;
  sampling.stop = {};  // only the reply reads them
  std::vector<Token>& stops = sampling.stop_token_ids;
  if (!sampling.ignore_eos) stops.insert(stops.end(), stop_tokens_.begin(), stop_tokens_.end());
  return {.prompt = prompt.tokens,
          .sampling = std::move(sampling),
          .snapshot_hints = prompt.snapshot_hints,
          .cache_salt = request.cache_salt,
          .priority = queue_.priority(request.priority),
          .media = prompt.media,
          .kv_transfer_params = request.kv_transfer_params,
          .data_parallel_rank = request.data_parallel_rank};
}

std::shared_ptr<chat::Reply> Generator::make_reply(const GenerateRequest& request, const Input& input,
                                                   const chat::Prompt& prompt) const {
  const chat::ReplyOptions options{inputs_.resolve(request.sampling, prompt.tokens.size()), request.format,
                                   stop_tokens_};
  const auto* conversation = std::get_if<Conversation>(&input);
  return conversation != nullptr ? inputs_.chat().chat_reply(*conversation, prompt, options)
                                 : inputs_.chat().text_reply(prompt.tokens, options);
}

Transcript Generator::transcript(const Input& input, const chat::Prompt& prompt) const {
  const auto* conversation = std::get_if<Conversation>(&input);
  const bool harmony = conversation != nullptr && inputs_.chat().dialect_name() == "harmony";
  return {prompt.text.empty() ? inputs_.tokenizer().decode(prompt.tokens, false) : prompt.text,
          harmony ? inputs_.chat().harmony_input_messages(*conversation) : ""};
}

std::unique_ptr<RequestStream> Generator::submit(const GenerateRequest& request, SubmitOptions options) {
  check(request);
  const LoraAdapter adapter = find_adapter(request.adapter);
  const bool dry_run = options.dry_run;
  std::string request_id = std::move(options.request_id);
  const std::shared_ptr<RequestState> state = make_state(request, std::move(options));

  // Nothing is submitted until every choice is known to be valid.
  const std::shared_ptr<const TokenFilter> filter = make_filter(request.sampling, inputs_);
  std::vector<RenderedPrompt> prompts;
  std::vector<Choice> choices;
  for (const Input& input : request.inputs) {
    Prompt prompt = inputs_.render_to_fit(input, request);
    check_copies(request, input, prompt.tokens.size());
    for (int index = 0; index < request.n; ++index) {
      engine::Request sequence = make_engine_request(request, prompt, index);
      const std::shared_ptr<chat::Reply> reply = with_filter(make_reply(request, input, prompt), filter);
      const auto output =
          std::make_shared<OutputProcessor>(state, reply, sequence, choices.size(), request.n);
      sequence.adapter = adapter.weights;
      sequence.cache_salt.insert(0, adapter.cache_salt);
      for (const std::shared_ptr<const ProcessedImage>& image : prompt.processed_images)
        sequence.media.encoders.emplace_back(
            [images = inputs_.images(), image] { return images->encode(*image); });
      sequence.guide = reply;
      sequence.listener = output;
      choices.push_back({std::move(sequence), output});
    }
    if (dry_run) continue;
    if (args_.observability.enable_log_requests)
      log::info("prompt: " + transcript(input, prompt).text.substr(0, max_log_bytes(args_.observability)));
    Transcript shown = request.wants_transcript ? transcript(input, prompt) : Transcript();
    prompts.push_back({std::move(prompt.tokens), std::move(shown)});
  }
  if (dry_run) return nullptr;
  const auto group = std::make_shared<SequenceGroup>(queue_.engine(), choices.size());
  std::unique_ptr<RequestStream> stream =
      make_generate_stream(state, group, std::move(prompts), choices.size());
  track(std::move(request_id), group);
  submit_choices({group, std::move(choices), static_cast<size_t>(request.n),
                  request.use_beam_search ? std::optional(request.length_penalty) : std::nullopt});
  return stream;
}

void Generator::track(std::string request_id, const std::shared_ptr<SequenceGroup>& group) {
  const std::lock_guard lock(open_mutex_);
  if (open_.size() == open_.capacity()) {
    std::erase_if(open_, [](const OpenRequest& request) { return request.group.expired(); });
    open_.reserve(2 * open_.size());  // so that the next sweep is as many requests away
  }
  open_.push_back({std::move(request_id), group});
}

int Generator::abort(const std::optional<std::set<std::string>>& request_ids) {
  const std::lock_guard lock(open_mutex_);
  int count = 0;
  for (const OpenRequest& request : open_) {
    if (request_ids && (request.id.empty() || !request_ids->contains(request.id))) continue;
    const std::shared_ptr<SequenceGroup> group = request.group.lock();
    if (!group || group->is_cancelled()) continue;
    group->cancel();
    ++count;
  }
  return count;
}

void Generator::Submission::start(size_t first) {
  if (!length_penalty) return group->submit(first, std::move(choices[first].request));
  std::vector<engine::Request> beams;
  for (Choice& choice : std::span(choices).subspan(first, n)) beams.push_back(std::move(choice.request));
  start_beam_search(group, first, std::move(beams),
                    {.width = static_cast<size_t>(n), .length_penalty = *length_penalty});
}

void Generator::submit_choices(Submission submission) {
  std::vector<Choice>& choices = submission.choices;
  for (Choice& choice : choices) choice.output->hold(queue_.take_slot());
  try {
    for (size_t first = 0; first < choices.size(); first += submission.stride()) submission.start(first);
  } catch (const std::invalid_argument& error) {
    throw RequestError("", error.what());
  }
}

}  // namespace sluice::llm
