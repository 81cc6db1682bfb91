#include "server/stored_responses.h"

#include <fmt/core.h>

#include <atomic>

#include "base/log.h"
#include "server/reply_producer.h"
#include "sluice/error.h"

namespace sluice::server {

// The end of the reply waits until the response is stored, so that its id works as soon as a client has it.
class StoredResponses::Foreground final : public ReplyProducer {
 public:
  Foreground(StoredResponses& owner, Serving& serving, api::ResponseCall call, Origin origin)
      : ReplyProducer(serving, std::move(call.call), api::Protocol::kOpenAi, std::move(origin)),
        owner_(owner),
        id_(std::move(call.id)),
        input_(std::move(call.input)),
        held_(owner.held_.hold(input_.size())) {}

  void watch(std::function<void()> wake) override {
    wake_ = wake;
    ReplyProducer::watch(std::move(wake));
  }

  bool pull(std::string& out) override {
    if (stored_) {
      if (!*stored_) return false;
      out += last_bytes_;
      return true;
    }
    const size_t start = out.size();
    if (!ReplyProducer::pull(out)) return false;
    last_bytes_ = out.substr(start);
    out.resize(start);
    stored_ = std::make_shared<std::atomic<bool>>(false);
    owner_.pool_.post([&owner = owner_, id = id_,
                       entry = ResponseStore::Entry{writer().whole(), std::move(input_)}, stored = stored_,
                       wake = wake_] {
      owner.keep(id, entry);
      *stored = true;
      wake();
    });
    return false;
  }

 private:
  StoredResponses& owner_;
  std::string id_;
  std::string input_;
  std::shared_ptr<void> held_;
  std::function<void()> wake_;
  std::shared_ptr<std::atomic<bool>> stored_;
  std::string last_bytes_;
};

// A reply that the pool drives, with no client. It keeps its events for any who attach.
class StoredResponses::Background : public std::enable_shared_from_this<Background> {
 public:
  Background(StoredResponses& owner, Serving& serving, api::ResponseCall call, Origin origin)
      : owner_(owner),
        id_(std::move(call.id)),
        input_(std::move(call.input)),
        held_(owner.held_.hold(input_.size())),
        reply_(serving, std::move(call.call), api::Protocol::kOpenAi, std::move(origin)) {}

  void start() {
    reply_.watch([&pool = owner_.pool_, weak = weak_from_this()] {
      pool.post([weak] {
        if (const auto self = weak.lock()) self->advance(false);
      });
    });
    advance(false);
  }

  void advance(bool cancel) {
    const std::lock_guard lock(reply_mutex_);
    if (ended_) return;
    if (cancel) reply_.cancel();
    std::string events;
    const bool ended = reply_.pull(events);
    if (ended) {
      owner_.keep(id_, {reply_.writer().whole(), input_});
      const std::lock_guard registry(owner_.mutex_);
      owner_.running_.erase(id_);
    }
    const std::lock_guard published(events_mutex_);
    events_ += events;
    ended_ = ended;
    for (const auto& [follower, wake] : followers_) wake();
  }

  api::StoredResponse snapshot() {
    const std::lock_guard lock(reply_mutex_);
    return {reply_.writer().whole(), input_};
  }

 private:
  friend class Follower;

  StoredResponses& owner_;
  const std::string id_;
  const std::string input_;
  const std::shared_ptr<void> held_;
  std::mutex reply_mutex_;  // held over writes to the disk, so the I/O thread never takes it
  ReplyProducer reply_;

  std::mutex events_mutex_;
  std::string events_;
  bool ended_ = false;  // written under both locks
  std::map<const Follower*, std::function<void()>> followers_;
};

class StoredResponses::Follower final : public Producer {
 public:
  Follower(std::shared_ptr<Background> source, size_t first) : source_(std::move(source)), to_skip_(first) {}

  ~Follower() override {
    const std::lock_guard lock(source_->events_mutex_);
    source_->followers_.erase(this);
  }

  void watch(std::function<void()> wake) override {
    const std::lock_guard lock(source_->events_mutex_);
    source_->followers_[this] = std::move(wake);
  }

  bool pull(std::string& out) override {
    const std::lock_guard lock(source_->events_mutex_);
    const std::string& events = source_->events_;
    for (; to_skip_ > 0 && position_ < events.size(); --to_skip_)
      position_ = events.find("\n\n", position_) + 2;
    const size_t cut = events.find("\n\n", position_ + kPieceBytes);
    const size_t end = cut == std::string::npos ? events.size() : cut + 2;
    out.append(events, position_, end - position_);
    position_ = end;
    if (end == events.size()) return source_->ended_;
    source_->followers_.at(this)();
    return false;
  }

 private:
  // So that clients who attach late and do not read cannot each hold a copy of all the events.
  static constexpr size_t kPieceBytes = size_t{64} << 10;

  std::shared_ptr<Background> source_;
  size_t to_skip_;
  size_t position_ = 0;
};

void StoredResponses::keep(const std::string& id, const ResponseStore::Entry& entry) {
  if (!store_.is_on()) return;
  try {
    store_.put(id, entry, api::unix_seconds());
  } catch (const std::exception& error) {
    log::warning(fmt::format("{} was not stored: {}", id, error.what()));
  }
}

void StoredResponses::limit_request(api::json::object& body) const {
  if (store_.is_on()) return;
  const api::json::value flags = {{"store", body["store"]}, {"background", body["background"]}};
  api::Field(flags)["store"].boolean();
  if (const api::Field background = api::Field(flags)["background"]; background.boolean().value_or(false))
    background.refuse("false on a server that stores no responses (--response-store none)");
  body["store"] = false;
}

HttpResponse StoredResponses::start(Serving& serving, api::ResponseCall call, bool streams, Origin origin) {
  origin.tool_headers = std::move(call.tool_headers);
  if (!call.store) {
    return respond_with(std::make_shared<ReplyProducer>(serving, std::move(call.call), api::Protocol::kOpenAi,
                                                        std::move(origin)),
                        streams);
  }
  held_.check_room();
  if (!call.background) {
    return respond_with(std::make_shared<Foreground>(*this, serving, std::move(call), std::move(origin)),
                        streams);
  }
  const std::string id = call.id;
  const auto background = std::make_shared<Background>(*this, serving, std::move(call), std::move(origin));
  api::StoredResponse first = background->snapshot();
  if (const size_t bytes = first.response.size() + first.input.size(); bytes > store_.largest_entry()) {
    throw RequestError(
        "input", fmt::format("input makes a background response of {} bytes, but the limit (a quarter of "
                             "--response-store-max-bytes) is {}",
                             bytes, store_.largest_entry()));
  }
  store_.put(id, {first.response, std::move(first.input)}, api::unix_seconds());
  {
    const std::lock_guard lock(mutex_);
    running_.emplace(id, background);
  }
  background->start();
  return streams ? respond_with(std::make_shared<Follower>(background, 0), true)
                 : HttpResponse{200, std::move(first.response)};
}

std::shared_ptr<StoredResponses::Background> StoredResponses::running(std::string_view id) {
  const std::lock_guard lock(mutex_);
  const auto found = running_.find(id);
  return found != running_.end() ? found->second : nullptr;
}

std::optional<api::StoredResponse> StoredResponses::find(std::string_view id) {
  if (!store_.is_on()) {
    throw RequestError("response_id",
                       fmt::format("no response with the id {} is stored: this server stores none "
                                   "(--response-store none), so send the whole conversation",
                                   api::excerpt(id)),
                       ErrorKind::kNotFound);
  }
  if (const auto background = running(id)) return background->snapshot();
  std::optional<ResponseStore::Entry> entry = store_.find(id, api::unix_seconds());
  if (!entry) return std::nullopt;
  api::json::object response = api::parse_object(entry->response, "a stored response");
  if (api::is_open_status(response["status"])) {
    response["status"] = "failed";
    response["error"] = {{"code", "server_error"},
                         {"message", "the server stopped before this response ended"}};
    entry->response = api::to_json(std::move(response));
  }
  return api::StoredResponse{std::move(entry->response), std::move(entry->input)};
}

api::StoredResponse StoredResponses::get(std::string_view id) {
  std::optional<api::StoredResponse> stored = find(id);
  if (stored) return std::move(*stored);
  throw RequestError("response_id", fmt::format("no response with the id {} is stored", api::excerpt(id)),
                     ErrorKind::kNotFound);
}

HttpResponse StoredResponses::follow(std::string_view id, size_t first) {
  if (auto background = running(id))
    return respond_with(std::make_shared<Follower>(std::move(background), first), true);
  // Events are not stored. The last one holds all that the missed ones said.
  api::json::object response = api::parse_object(get(id).response, "a stored response");
  const std::string type = api::last_event_type(response["status"].as_string());
  return {200,
          fmt::format(
              "event: {}\ndata: {}\n\n", type,
              api::to_json({{"type", type}, {"sequence_number", first}, {"response", std::move(response)}})),
          kEventStreamType};
}

std::string StoredResponses::cancel(std::string_view id) {
  if (const auto background = running(id)) background->advance(true);
  std::string response = get(id).response;
  if (api::parse_object(response, "a stored response")["background"] != true) {
    throw RequestError("response_id", "only a response made with `background` can be cancelled");
  }
  return response;
}

void StoredResponses::erase(std::string_view id) {
  if (const auto background = running(id)) background->advance(true);
  get(id);
  store_.erase(id);
}

}  // namespace sluice::server
