
#include "llm/replay/replay_client.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <list>
#include <mutex>
#include <set>
#include <thread>

#include "chat/script.h"
#include "llm/replay/recording.h"

#include "sluice/error.h"

namespace sluice::llm {
namespace {

using engine::Finish;

struct Sequence {
  engine::RequestId id;
  engine::Request request;
  chat::Reply& reply;
  chat::Script script;
  bool cut_by_length;
  bool started = false;
  bool waiting_for_client = false;
  int generated = 0;
};

// A script gives each of its tokens a probability of 1.
PositionLogprobs certain(Token token, int alternatives) {
  const TokenLogprob chosen{token, 0, 1};
  return {chosen, alternatives > 0 ? std::vector{chosen} : std::vector<TokenLogprob>()};
}

void start(Sequence& sequence) {
  const engine::Request& request = sequence.request;
  std::vector<PositionLogprobs> logprobs;
  const SamplingParams& sampling = request.sampling;
  for (size_t at = sampling.prompt_logprob_start + 1; sampling.prompt_logprobs && at < request.prompt.size();
       ++at) {
    PositionLogprobs position = certain(request.prompt[at], *sampling.prompt_logprobs);
    if (!sampling.prompt_logprob_token_ids.empty()) {
      for (const Token token : sampling.prompt_logprob_token_ids[logprobs.size()])
        position.listed_logprobs.push_back(token == request.prompt[at] ? 0 : -INFINITY);
    }
    logprobs.push_back(std::move(position));
  }
  request.listener->on_start();
  request.listener->on_prompt(0, std::move(logprobs));
  sequence.started = true;
}

std::optional<Finish> advance(Sequence& sequence) {
  const SamplingParams& sampling = sequence.request.sampling;
  if (!sequence.started) start(sequence);
  if (sampling.max_tokens == 0) return Finish::kLength;
  const Token token = sequence.script.next(sequence.reply);
  const bool stops = std::ranges::find(sampling.stop_token_ids, token) != sampling.stop_token_ids.end();
  if (stops && sequence.cut_by_length) return Finish::kLength;
  const Verdict verdict = sequence.reply.accept(token);
  if (verdict == Verdict::kFail) throw std::runtime_error("the output broke the request's constraints");
  std::optional<PositionLogprobs> logprobs;
  if (sampling.logprobs) logprobs = certain(token, *sampling.logprobs);
  sequence.waiting_for_client = !sequence.request.listener->on_token(token, std::move(logprobs));
  if (verdict == Verdict::kStop) return Finish::kStop;
  if (++sequence.generated >= sampling.max_tokens) return Finish::kLength;
  return std::nullopt;
}

// It steps like the engine: a token for each sequence in turn.
class ReplayClient final : public EngineClient {
 public:
  ReplayClient(const chat::Processor& processor, std::vector<ScriptLine> lines)
      : processor_(processor), lines_(std::move(lines)), thread_([this] { run(); }) {}

  ~ReplayClient() override {
    command([&] { stopping_ = true; });
    thread_.join();
  }

  engine::RequestId submit(engine::Request request) override {
    auto& reply = dynamic_cast<chat::Reply&>(*request.guide);
    const ScriptLine& line = next_line(request.prompt);
    chat::Script script(processor_, line.raw);
    engine::RequestId id = 0;
    command([&] {
      id = ++last_id_;
      arrived_.push_back({id, std::move(request), reply, std::move(script), line.cut_by_length});
    });
    return id;
  }

  void cancel(engine::RequestId id) override {
    command([&] { cancelled_.insert(id); });
  }
  void resume(engine::RequestId id) override {
    command([&] { resumed_.insert(id); });
  }
  void unpause() override {
    command([&] { pause_.reset(); });
  }
  void reset_prefix_cache() override {}  // a script caches nothing

  void pause(engine::PauseMode mode) override {
    command([&] {
      pause_ = mode;
      abort_ = mode == engine::PauseMode::kAbort;
    });
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] {
      return pause_ != mode || mode == engine::PauseMode::kKeep || (running_ == 0 && !abort_);
    });
  }

  engine::Stats stats() const override {
    const std::lock_guard lock(mutex_);
    return {.running = running_, .waiting = static_cast<int>(arrived_.size()), .paused = pause_.has_value()};
  }

 private:
  template <typename Change>
  void command(const Change& change) {
    const std::lock_guard lock(mutex_);
    change();
    commanded_ = true;
    changed_.notify_all();
  }

  const ScriptLine& next_line(std::span<const Token> prompt) {
    const bool matches =
        std::ranges::any_of(lines_, [](const ScriptLine& line) { return !line.match.empty(); });
    const std::string text = matches ? processor_.tokenizer().decode(prompt, false) : "";
    const std::lock_guard lock(mutex_);
    for (size_t tried = 0; tried < lines_.size(); ++tried) {
      const ScriptLine& line = lines_[cursor_];
      cursor_ = (cursor_ + 1) % lines_.size();
      if (text.find(line.match) != std::string::npos) return line;
    }
    throw RequestError("", "no line of the replay script has a `match` that is in this prompt");
  }

  // True if the sequence has ended.
  static bool step(Sequence& sequence, bool cancelled, bool frozen) {
    std::optional<engine::Outcome> outcome;
    try {
      if (cancelled) {
        outcome = {Finish::kCancelled};
      } else if (!frozen && !sequence.waiting_for_client) {
        if (const auto finish = advance(sequence)) outcome = {*finish};
      }
    } catch (const std::exception& error) {
      outcome = {Finish::kFailed, error.what()};
    }
    if (outcome) sequence.request.listener->on_finish(*outcome);
    return outcome.has_value();
  }

  void run() {
    std::list<Sequence> active;
    for (bool busy = false, stopping = false; !stopping;) {
      std::unique_lock lock(mutex_);
      running_ = static_cast<int>(active.size());
      if (pause_) changed_.notify_all();
      changed_.wait(lock, [&] { return busy || commanded_; });
      commanded_ = false;
      stopping = stopping_;
      const bool abort = std::exchange(abort_, false) || stopping;
      const bool frozen = pause_ == engine::PauseMode::kKeep;
      const std::set<engine::RequestId> cancelled = std::exchange(cancelled_, {});
      const std::set<engine::RequestId> resumed = std::exchange(resumed_, {});
      for (auto next = arrived_.begin(); next != arrived_.end();) {
        const auto sequence = next++;
        if (!pause_ || abort || cancelled.contains(sequence->id))
          active.splice(active.end(), arrived_, sequence);
      }
      running_ = static_cast<int>(active.size());
      lock.unlock();

      busy = false;
      active.remove_if([&](Sequence& sequence) {
        if (resumed.contains(sequence.id)) sequence.waiting_for_client = false;
        const bool ended = step(sequence, abort || cancelled.contains(sequence.id), frozen);
        busy = busy || (!ended && !frozen && !sequence.waiting_for_client);
        return ended;
      });
    }
  }

  const chat::Processor& processor_;
  const std::vector<ScriptLine> lines_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  size_t cursor_ = 0;
  engine::RequestId last_id_ = 0;
  std::list<Sequence> arrived_;
  std::set<engine::RequestId> cancelled_;
  std::set<engine::RequestId> resumed_;
  std::optional<engine::PauseMode> pause_;
  int running_ = 0;
  bool abort_ = false;
  bool commanded_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<EngineClient> make_replay_client(const chat::Processor& processor, std::string_view script) {
  return std::make_unique<ReplayClient>(processor, read_script(script));
}

}  // namespace sluice::llm
