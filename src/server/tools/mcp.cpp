#include "server/tools/mcp.h"

#include <algorithm>
#include <atomic>
#include <boost/json/serialize.hpp>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "chat/schema.h"
#include "net/http.h"

namespace sluice::server {

namespace json = boost::json;

class McpSession::Transport {
 public:
  virtual ~Transport() = default;
  // The answer to a message that has an id, and else null.
  virtual json::value send(const json::object& message) = 0;
};

namespace {

constexpr size_t kLargestAnswer = size_t{16} << 20;

void check_size(size_t bytes) {
  if (bytes > kLargestAnswer) throw std::runtime_error("an answer is larger than 16 MiB");
}

// Server-sent events.
class EventReader {
 public:
  template <typename OnEvent>
  void read(std::string_view bytes, const OnEvent& on_event) {
    check_size(line_.size() + data_.size() + bytes.size());
    for (const char byte : bytes) {
      if (byte == '\r') continue;
      if (byte != '\n') {
        line_ += byte;
        continue;
      }
      const std::string line = std::exchange(line_, {});
      const std::string value =
          line.substr(std::min(line.size(), line.find_first_not_of(' ', line.find(':') + 1)));
      if (line.starts_with("event:")) type_ = value;
      if (line.starts_with("data:")) data_.append(data_.empty() ? "" : "\n").append(value);
      if (line.empty()) on_event(std::exchange(type_, {}), std::exchange(data_, {}));
    }
  }

 private:
  std::string line_;
  std::string type_;
  std::string data_;
};

// Null for any other message, such as a notice or a request of the server's own.
json::value answer_to(const json::value& id, std::string_view text) {
  json::value message = chat::parse_json(text).value_or(nullptr);
  const json::value* own = chat::member(message, "id");
  return own != nullptr && *own == id && chat::member(message, "method") == nullptr ? message : nullptr;
}

void check_status(const net::Response& response) {
  if (!response.ok()) {
    throw std::runtime_error("it answered with the status " + std::to_string(response.status) + ": " +
                             net::excerpt(response.body));
  }
}

std::string origin_of(const std::string& url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

// libcurl would take the headers, which may hold a key, to any host.
net::Response send_following(net::Request request) {
  constexpr int kMaxRedirects = 5;
  const std::optional<net::Url> start = net::parse_url(request.url);
  for (int redirects = 0;; ++redirects) {
    net::Response response = net::send(request);
    if (response.status / 100 != 3 || redirects == kMaxRedirects) return response;
    const std::optional<net::Url> next = net::parse_url(response.header("location"), request.url);
    if (!start || !next || origin_of(next->text) != origin_of(start->text))
      throw std::runtime_error("it redirects to another origin: " +
                               net::excerpt(response.header("location")));
    request.url = next->text;
  }
}

class Streamable final : public McpSession::Transport {
 public:
  explicit Streamable(net::Request base) : base_(std::move(base)) {
    base_.headers.emplace_back("Accept: application/json, text/event-stream");
  }

  ~Streamable() override {
    if (!has_session_) return;
    base_.deletes = true;
    base_.total_seconds = 2;
    base_.is_cancelled = nullptr;
    try {
      send_following(base_);
    } catch (const std::exception& error) {
      log::warning(std::string("a tool server's session was left open: ") + error.what());
    }
  }

  json::value send(const json::object& message) override {
    struct Answered {};  // a server need not close its stream
    const json::value* id = message.if_contains("id");
    net::Request request = base_;
    request.body = json::serialize(message);
    json::value answer;
    std::string body;
    std::string session;
    EventReader events;
    request.on_body = [&](const net::Response& response, std::string_view bytes) {
      if (id == nullptr) return;
      session = response.header("mcp-session-id");
      if (!response.header("content-type").starts_with("text/event-stream"))
        return check_size(body.append(bytes).size());
      events.read(bytes, [&](const std::string& /*type*/, const std::string& data) {
        answer = answer_to(*id, data);
        if (!answer.is_null()) throw Answered();
      });
    };
    try {
      check_status(send_following(request));
      if (id != nullptr) answer = answer_to(*id, body);
    } catch (const Answered&) {
      body.clear();
    }
    if (message.at("method") == "initialize") join(session, answer);
    return answer;
  }

 private:
  void join(const std::string& session, const json::value& answer) {
    has_session_ = !session.empty();
    if (std::ranges::any_of(session, [](unsigned char sign) { return sign < ' '; }))
      throw std::runtime_error("its session's id holds a control character");
    if (has_session_) base_.headers.push_back("Mcp-Session-Id: " + session);
    if (const json::value* result = chat::member(answer, "result"))
      base_.headers.push_back("MCP-Protocol-Version: " +
                              net::excerpt(chat::string_member(*result, "protocolVersion")));
  }

  net::Request base_;
  bool has_session_ = false;
};

// Messages are posted to an address that the stream names, and answered on the stream.
class OneStream final : public McpSession::Transport {
 public:
  explicit OneStream(net::Request base) : base_(std::move(base)), reader_([this] { read(); }) {}

  ~OneStream() override {
    closing_ = true;
    reader_.join();
  }

  json::value send(const json::object& message) override {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(base_.total_seconds);
    std::unique_lock lock(mutex_);
    const auto await = [&](const auto& is_done) {
      while (!changed_.wait_for(lock, std::chrono::milliseconds(200), is_done)) {
        if (!failure_.empty()) throw std::runtime_error(failure_);
        if (base_.is_cancelled() || std::chrono::steady_clock::now() > deadline)
          throw std::runtime_error("it did not answer in time");
      }
    };
    await([&] { return !endpoint_.empty(); });
    net::Request request = base_;
    request.url = endpoint_;
    request.body = json::serialize(message);
    awaited_ = message.contains("id") ? message.at("id") : nullptr;
    lock.unlock();
    check_status(send_following(request));
    lock.lock();
    await([&] { return awaited_.is_null(); });
    return std::exchange(answer_, nullptr);
  }

 private:
  void take_event(const std::string& type, const std::string& data) {
    const std::lock_guard lock(mutex_);
    if (type == "endpoint") {
      const std::string origin = origin_of(base_.url);
      endpoint_ = data.starts_with('/') ? origin + data : data;
      if (!endpoint_.starts_with(origin + "/")) {
        endpoint_.clear();
        throw std::runtime_error("it asks for messages at another host");
      }
    } else if (!awaited_.is_null()) {
      answer_ = answer_to(awaited_, data);
      if (!answer_.is_null()) awaited_ = nullptr;
    }
    changed_.notify_one();
  }

  void read() {
    EventReader events;
    net::Request request = base_;
    request.headers.emplace_back("Accept: text/event-stream");
    request.total_seconds = 0;
    request.is_cancelled = [this] { return closing_.load(); };
    request.on_body = [&](const net::Response& /*response*/, std::string_view bytes) {
      events.read(bytes, [&](const std::string& type, const std::string& data) { take_event(type, data); });
    };
    std::string failure = "it closed its stream";
    try {
      check_status(send_following(request));
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::lock_guard lock(mutex_);
    failure_ = std::move(failure);
  }

  const net::Request base_;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string endpoint_;
  json::value awaited_;  // a message's id
  json::value answer_;
  std::string failure_;
  std::thread reader_;
};

}  // namespace

McpSession::McpSession(const std::string& url, std::vector<std::string> headers, int seconds,
                       std::function<bool()> is_cancelled) {
  net::Request base{.url = url,
                    .headers = std::move(headers),
                    .follow_redirects = false,
                    .total_seconds = seconds,
                    .is_cancelled = std::move(is_cancelled)};
  if (url.substr(0, url.find('?')).ends_with("/sse")) {
    transport_ = std::make_unique<OneStream>(std::move(base));
  } else {
    transport_ = std::make_unique<Streamable>(std::move(base));
  }
  initialize_result_ = request("initialize", {{"protocolVersion", "2025-06-18"},
                                              {"capabilities", json::object()},
                                              {"clientInfo", {{"name", "sluice"}, {"version", "1"}}}});
  transport_->send({{"jsonrpc", "2.0"}, {"method", "notifications/initialized"}});
}

McpSession::~McpSession() = default;

json::object McpSession::request(std::string_view method, json::object parameters) {
  const json::value answer = transport_->send(
      {{"jsonrpc", "2.0"}, {"id", ++last_id_}, {"method", method}, {"params", std::move(parameters)}});
  if (const json::object* result = chat::object_member(answer, "result")) return *result;
  if (const json::value* error = chat::member(answer, "error"))
    throw McpError(net::excerpt(chat::string_member(*error, "message")));
  throw std::runtime_error("its answer is not one of the Model Context Protocol");
}

}  // namespace sluice::server
