#include "service/service.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "service/adapters.h"
#include "service/choices_job.h"
#include "service/images/images.h"
#include "service/tools/loop.h"
#include "sluice/error.h"

namespace sluice::service {
namespace {

constexpr size_t kTokensPerWholeUpdate = 64;
// They only wait for tool servers. Further calls wait their turn.
constexpr int kToolThreads = 32;
constexpr size_t kMostCopiedBytes = size_t{16} << 20;

[[noreturn]] void refuse_length(size_t tokens, size_t maximum) {
  throw RequestError("", fmt::format("prompt is too long: {} tokens > {} maximum", tokens, maximum),
                     ErrorKind::kContextOverflow);
}

// Each choice has its own copy of these, which takes some ten times their size in memory.
size_t bytes_for_each_choice(const GenerateRequest& generation, const Input& input) {
  size_t bytes = generation.format.definition.size();
  for (const std::string& choice : generation.format.choices) bytes += choice.size();
  for (const std::string& stop : generation.sampling.stop) bytes += stop.size();
  if (const auto* conversation = std::get_if<Conversation>(&input)) {
    for (const Tool& tool : conversation->tools) bytes += tool.name.size() + tool.parameters.size();
  }
  return bytes;
}

void check_copies(const GenerateRequest& generation, const Input& input, size_t prompt_tokens) {
  const size_t choices = generation.inputs.size() * generation.n;
  const size_t bytes =
      (choices - 1) * bytes_for_each_choice(generation, input) + (generation.n - 1) * prompt_tokens;
  if (bytes <= kMostCopiedBytes) return;
  throw RequestError(
      generation.n > 1 ? "n" : "prompt",
      fmt::format("{} choices would each repeat the prompt, tools, stop strings and output format: "
                  "{} bytes in all, but the limit is {}; ask for fewer at a time",
                  choices, bytes, kMostCopiedBytes));
}

template <typename Value>
void fill(std::optional<Value>& value, const std::optional<Value>& fallback, Value neutral) {
  if (!value) value = fallback.value_or(neutral);
}

}  // namespace

Service::Service(std::unique_ptr<chat::Processor> processor, std::unique_ptr<Runner> runner, Options options,
                 Observer& observer)
    : options_(std::move(options)),
      observer_(observer),
      seeds_(options_.seed.value_or(std::random_device()())),
      processor_(std::move(processor)),
      recorder_(options_.record.empty() ? nullptr : std::make_unique<Recorder>(options_.record)),
      tracer_(options_.traces.url.empty() ? nullptr : std::make_unique<Tracer>(options_.traces)),
      runner_(std::move(runner)),
      tool_threads_(options_.tools ? kToolThreads : 0),
      image_thread_(options_.images ? 1 : 0) {}

Prompt Service::render(const Input& input, std::string_view cache_salt, size_t most_tokens) const {
  if (const auto* tokens = std::get_if<std::vector<Token>>(&input)) {
    check_tokens(*tokens, "prompt");
    return {{.tokens = *tokens}};
  }
  if (const auto* text = std::get_if<TextInput>(&input)) {
    processor_->tokenizer().refuse_far_beyond(text->text, most_tokens);
    return {{text->text, processor_->tokenizer().encode(text->text, text->add_special_tokens)}};
  }
  const auto render_chat = [&](const Conversation& conversation) {
    // Truncation may yet bring it within the context.
    const size_t most_image_tokens = size_t{2} * options_.max_model_len;
    return conversation.images.empty() ? Prompt{processor_->render(conversation, {}, most_tokens)}
                                       : options_.images->render(*processor_, conversation, most_tokens,
                                                                 most_image_tokens, cache_salt);
  };
  const auto& conversation = std::get<Conversation>(input);
  if (options_.exclude_tools_when_tool_choice_none &&
      conversation.tool_choice.mode == ToolChoice::Mode::kNone) {
    Conversation bare = conversation;
    bare.tools.clear();
    return render_chat(bare);
  }
  return render_chat(conversation);
}

Prompt Service::render_to_fit(const Input& input, const GenerateRequest& generation) const {
  const Truncation& truncation = generation.truncation;
  const size_t context = options_.max_model_len;
  Prompt prompt;
  try {
    prompt = render(input, generation.cache_salt, truncation.tokens == 0 ? context : SIZE_MAX);
  } catch (const text::TooManyTokens& excess) {
    refuse_length(excess.estimate, context);
  }
  std::vector<Token>& tokens = prompt.tokens;
  if (tokens.empty()) throw RequestError("prompt", "the prompt is empty");

  const size_t wanted = generation.sampling.max_tokens.value_or(1);
  const size_t kept = truncation.tokens > 0 ? truncation.tokens : context - std::min(wanted, context / 2);
  if (truncation.tokens != 0 && tokens.size() > kept) {
    keep_tokens(prompt, truncation.keep_start ? 0 : static_cast<int>(tokens.size() - kept),
                static_cast<int>(kept));
    prompt.text = processor_->tokenizer().decode(tokens, false);
    prompt.snapshot_hints.clear();
  }
  if (tokens.size() + std::min<size_t>(wanted, 1) > context) {
    refuse_length(tokens.size(), std::min(context, tokens.size() - 1));
  }
  return prompt;
}

SamplingParams Service::resolve(const SamplingParams& asked, size_t prompt_tokens) const {
  const SamplingParams& defaults = options_.defaults;
  SamplingParams sampling = asked;
  fill(sampling.temperature, defaults.temperature, 1.0F);
  fill(sampling.top_k, defaults.top_k, 0);
  fill(sampling.top_p, defaults.top_p, 1.0F);
  fill(sampling.min_p, defaults.min_p, 0.0F);
  fill(sampling.presence_penalty, defaults.presence_penalty, 0.0F);
  fill(sampling.frequency_penalty, defaults.frequency_penalty, 0.0F);
  fill(sampling.repetition_penalty, defaults.repetition_penalty, 1.0F);
  const int room = options_.max_model_len - static_cast<int>(prompt_tokens);
  fill(sampling.max_tokens, defaults.max_tokens, room);
  sampling.max_tokens = std::min({*sampling.max_tokens, room, options_.max_output_tokens.value_or(room)});
  sampling.min_tokens = std::min(sampling.min_tokens, *sampling.max_tokens);
  return sampling;
}

void Service::check_tokens(std::span<const Token> tokens, const std::string& field) const {
  for (const Token token : tokens) {
    if (token < options_.vocab_size) continue;
    throw RequestError(field, fmt::format("{} holds the token id {}, but the vocabulary ends at {}", field,
                                          token, options_.vocab_size - 1));
  }
}

void Service::check(const GenerateRequest& generation) const {
  const SamplingParams& sampling = generation.sampling;
  for (const auto& [field, count] :
       {std::pair{"logprobs", sampling.logprobs}, std::pair{"prompt_logprobs", sampling.prompt_logprobs}}) {
    if (count <= options_.max_logprobs) continue;
    throw RequestError(field, fmt::format("{} asks for {} alternatives, but the limit (--max-logprobs) is {}",
                                          field, *count, options_.max_logprobs));
  }
  if (sampling.max_tokens && sampling.min_tokens > *sampling.max_tokens) {
    throw RequestError("min_tokens",
                       fmt::format("min_tokens must be at most max_tokens, which is {}, but is {}",
                                   *sampling.max_tokens, sampling.min_tokens));
  }
  check_tokens(sampling.stop_token_ids, "stop_token_ids");
  for (const auto& bias : sampling.logit_bias) check_tokens({&bias.first, 1}, "logit_bias");
  check_room(static_cast<int>(generation.inputs.size()) * generation.n);
}

void Service::check_room(int sequences) const {
  if (open_sequences_ + sequences > options_.max_open_sequences) {
    throw RequestError(
        "",
        fmt::format("the queue is full: the limit (--max-num-queued-reqs) is {} sequences",
                    options_.max_open_sequences),
        sequences > options_.max_open_sequences ? ErrorKind::kInvalid : ErrorKind::kOverloaded);
  }
}

engine::Request Service::make_request(const GenerateRequest& generation, const Prompt& prompt, int index) {
  SamplingParams sampling = resolve(generation.sampling, prompt.tokens.size());
  if (!sampling.seed) {
    const std::lock_guard lock(seeds_mutex_);
    sampling.seed = seeds_();
  }
  *sampling.seed += index;
  sampling.stop = {};  // only the reply reads them
  std::vector<Token>& stops = sampling.stop_token_ids;
  if (!sampling.ignore_eos)
    stops.insert(stops.end(), options_.stop_tokens.begin(), options_.stop_tokens.end());
  return {.prompt = prompt.tokens,
          .sampling = std::move(sampling),
          .snapshot_hints = prompt.snapshot_hints,
          .cache_salt = generation.cache_salt,
          .priority = options_.priority_scheduling ? generation.priority : 0,
          .media = prompt.media};
}

std::shared_ptr<chat::Reply> Service::make_reply(const GenerateRequest& generation, const Input& input,
                                                 const chat::Prompt& prompt) const {
  const chat::ReplyOptions options{resolve(generation.sampling, prompt.tokens.size()), generation.format,
                                   options_.stop_tokens};
  const auto* conversation = std::get_if<Conversation>(&input);
  return conversation != nullptr ? processor_->chat_reply(*conversation, prompt, options)
                                 : processor_->text_reply(prompt.tokens, options);
}

Transcript Service::transcript(const Input& input, const chat::Prompt& prompt) const {
  const auto* conversation = std::get_if<Conversation>(&input);
  const bool harmony = conversation != nullptr && processor_->dialect_name() == "harmony";
  return {prompt.text.empty() ? processor_->tokenizer().decode(prompt.tokens, false) : prompt.text,
          harmony ? processor_->harmony_input_messages(*conversation) : ""};
}

std::unique_ptr<RequestStream> Service::start(const GenerateRequest& generation, bool streamed,
                                              Origin origin) {
  if (!offers_hosted_tools(generation)) return start_choices(generation, streamed, std::move(origin));
  auto start_turn = [=, this](const GenerateRequest& turn) { return start_choices(turn, streamed, origin); };
  return start_tool_loop(generation, std::move(start_turn), *options_.tools, tool_threads_, open_sequences_);
}

std::unique_ptr<RequestStream> Service::start_choices(const GenerateRequest& generation, bool streamed,
                                                      Origin origin) {
  check(generation);
  const NamedAdapter adapter =
      generation.adapter.empty() ? NamedAdapter() : options_.adapters->get(generation.adapter);
  const std::shared_ptr<RequestState> state(
      new RequestState{*processor_, observer_, open_sequences_, recorder_.get(),
                       std::make_shared<Origin>(std::move(origin)), Clock::now(), tracer_.get()});
  state->tokens_per_update =
      streamed ? generation.stream_interval.value_or(options_.stream_interval) : kTokensPerWholeUpdate;
  state->wants_transcript = generation.wants_transcript;
  if (options_.log_outputs) state->logged_output_bytes = options_.max_log_bytes;
  std::vector<RenderedPrompt> prompts;

  // Nothing is submitted until every choice is known to be sound.
  std::vector<Choice> choices;
  for (const Input& input : generation.inputs) {
    Prompt prompt = render_to_fit(input, generation);
    check_copies(generation, input, prompt.tokens.size());
    for (int index = 0; index < generation.n; ++index) {
      engine::Request request = make_request(generation, prompt, index);
      const std::shared_ptr<chat::Reply> reply = make_reply(generation, input, prompt);
      request.adapter = adapter.weights;
      request.cache_salt.insert(0, adapter.cache_salt);
      request.guide = reply;
      request.listener =
          std::make_shared<ChoiceListener>(state, reply, request, choices.size(), generation.n);
      choices.push_back({std::move(request), reply.get(), prompt.pictures});
    }
    if (options_.log_requests)
      log::info("prompt: " + transcript(input, prompt).text.substr(0, options_.max_log_bytes));
    Transcript shown = generation.wants_transcript ? transcript(input, prompt) : Transcript();
    prompts.push_back({std::move(prompt.tokens), std::move(shown)});
  }
  const auto sequences = std::make_shared<Sequences>(*runner_);
  std::unique_ptr<RequestStream> job = make_choices_job(state, sequences, std::move(prompts));
  if (!choices.front().pictures.empty()) {
    open_sequences_ += static_cast<int>(choices.size());
    image_thread_.post([this, sequences, choices = std::move(choices)]() mutable {
      encode_and_submit(*sequences, choices);
    });
    return job;
  }
  for (auto& [request, reply, pictures] : choices) {
    ++open_sequences_;
    try {
      sequences->submit(std::move(request), *reply);
    } catch (const std::exception& error) {
      --open_sequences_;
      if (dynamic_cast<const std::invalid_argument*>(&error) != nullptr) throw RequestError("", error.what());
      throw;
    }
  }
  return job;
}

// An image takes seconds, which neither the engine's thread nor those that render can spare.
void Service::encode_and_submit(Sequences& sequences, std::vector<Choice>& choices) const {
  for (auto& [request, reply, pictures] : choices) {
    const std::shared_ptr<engine::Listener> listener = request.listener;
    try {
      for (size_t index = 0; index < pictures.size() && !sequences.is_cancelled(); ++index)
        request.media.spans[index].values = options_.images->encode(*pictures[index]);
      if (sequences.is_cancelled()) {
        listener->on_finish({engine::Finish::kCancelled});
      } else {
        sequences.submit(std::move(request), *reply);
      }
    } catch (const std::exception& error) {
      listener->on_finish({engine::Finish::kFailed, error.what()});
    }
  }
}

}  // namespace sluice::service
