#include "server/connection.h"

#include <fmt/core.h>

#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <list>

#include "base/log.h"
#include "server/framing.h"

namespace sluice::server {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

constexpr size_t kReadBytes = 16 << 10;
constexpr size_t kPipelinedBytes = 1 << 20;
constexpr size_t kBodiesInMemory = 16;         // of the largest size, over all connections
constexpr double kSlowestUpload = 16 << 10;    // bytes a second
constexpr size_t kCopiedBodyBytes = 64 << 10;  // up to this, head and body go out in one write
constexpr double kLingerSeconds = 5;

// A read is always pending, also while a reply is being made: that is how a disconnect is noticed.
class HttpConnection final : public Connection, public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Socket socket, std::string peer, ConnectionContext& context)
      : context_(context),
        socket_(std::move(socket)),
        peer_(std::move(peer)),
        surplus_(++context.connections > context.options.max_connections) {}

  ~HttpConnection() override {
    enter(State::kClosed);
    --context_.connections;
  }

  void start() {
    if (!context_.tls) return read();
    tls_.emplace(socket_, *context_.tls);
    tls_->async_handshake(asio::ssl::stream_base::server, [self = shared_from_this()](error_code error) {
      if (!error) self->read();
    });
  }

  void tick() override {
    quiet_ += kTickSeconds;
    const HttpOptions& options = context_.options;
    const bool late =
        quiet_ > options.client_timeout_seconds + static_cast<double>(received_) / kSlowestUpload;
    if (state_ == State::kLingering || (state_ == State::kIdle && surplus_)) {
      if (quiet_ > kLingerSeconds) close();
    } else if (state_ == State::kIdle || writing()) {
      if (late) close();
    } else if (state_ == State::kReceiving) {
      if (late) refuse(408, "the request arrived too slowly (--client-timeout)");
    } else if (state_ == State::kSending && response_.producer && quiet_ >= options.keep_alive_seconds) {
      std::string sign;
      response_.producer->keep_alive(sign);
      append_body(sign);
      flush();
    }
  }

  void cut_off() override {
    guarded([this] {
      const std::string message = "the server is shutting down";
      if (response_.producer && response_.producer->abort(message)) return pump();
      if (state_ == State::kReceiving || state_ == State::kHandling) return refuse(503, message);
      if (!response_.producer) return;
      append_body("data: " + context_.handler.refuse(*request_, 503, message).body + "\n\n");
      end_stream();
      flush();
    });
  }

  void close() override {
    if (state_ == State::kHandling || response_.producer) context_.handler.end(*request_, kClientLeft);
    enter(State::kClosed);
    response_ = {};
    error_code ignored;
    ignored = socket_.close(ignored);
  }

 private:
  // kLingering reads and drops what a refused client still sends: closing on it would reset the connection
  // before it has read the refusal.
  enum class State { kIdle, kReceiving, kHandling, kSending, kLingering, kClosed };

  void enter(State state) {
    const auto open = [](State which) {
      return which >= State::kReceiving && which <= State::kSending ? 1 : 0;
    };
    context_.open_requests += open(state) - open(state_);
    if (state != State::kHandling) context_.request_bytes -= std::exchange(received_, 0);
    state_ = state;
    quiet_ = 0;
  }

  // A fault in one reply ends that connection alone.
  template <typename Step>
  void guarded(const Step& step) {
    try {
      if (state_ != State::kClosed) step();
    } catch (const std::exception& error) {
      log::error(fmt::format("a connection was dropped: {}", error.what()));
      close();
    }
  }

  void read() {
    auto done = [self = shared_from_this()](error_code error, size_t count) {
      if (error) return self->close();
      self->guarded([&] { self->on_read(count); });
    };
    if (tls_) return tls_->async_read_some(asio::buffer(chunk_), std::move(done));
    socket_.async_read_some(asio::buffer(chunk_), std::move(done));
  }

  void on_read(size_t count) {
    if (state_ <= State::kReceiving || (state_ != State::kLingering && reuse_))
      input_.append(chunk_.data(), count);
    if (input_.size() > kPipelinedBytes) return close();
    parse();
    if (state_ != State::kClosed) read();
  }

  void parse() {
    if (state_ == State::kIdle && !input_.empty()) {
      enter(State::kReceiving);
      request_ = std::make_shared<HttpRequest>(HttpRequest{.peer = peer_});
      parser_.emplace(context_.options.max_body_bytes);
    }
    while (state_ == State::kReceiving) {
      const size_t before = input_.size();
      const RequestParser::Step step = parser_->parse(input_, *request_);
      received_ += before - input_.size();
      context_.request_bytes += before - input_.size();
      if (step == RequestParser::Step::kFailed) return refuse(parser_->failure_status(), parser_->failure());
      if (context_.request_bytes >
          kBodiesInMemory * std::max(context_.options.max_body_bytes, kPipelinedBytes)) {
        return refuse(429, "too many large requests are arriving at once");
      }
      if (step == RequestParser::Step::kNeedMore) return;
      if (step == RequestParser::Step::kHead) screen();
      if (step == RequestParser::Step::kComplete) dispatch();
    }
  }

  void screen() {
    if (surplus_) {
      return refuse(429, fmt::format("the limit (--max-connections) is {} connections",
                                     context_.options.max_connections));
    }
    if (std::optional<HttpResponse> refusal = context_.handler.screen(*request_)) {
      reuse_ = parser_->done() && parser_->keep_alive();
      return respond(std::move(*refusal));
    }
    if (!request_->header("expect").empty() && !parser_->done()) {
      output_ += "HTTP/1.1 100 Continue\r\n\r\n";
      flush();
    }
  }

  void refuse(int status, std::string message) {
    reuse_ = false;
    respond(context_.handler.refuse(*request_, status, std::move(message)));
  }

  // The handler's threads hold the connection only weakly, so that it always dies on this one.
  template <typename Step>
  static void post(const Socket::executor_type& executor, std::weak_ptr<HttpConnection> weak, Step step) {
    asio::post(executor, [weak = std::move(weak), step = std::move(step)]() mutable {
      if (const auto self = weak.lock()) self->guarded([&] { step(*self); });
    });
  }

  void dispatch() {
    reuse_ = parser_->keep_alive();
    enter(State::kHandling);
    context_.handler.handle(
        request_, [executor = socket_.get_executor(), weak = weak_from_this()](HttpResponse response) {
          post(executor, weak, [response = std::move(response)](HttpConnection& self) mutable {
            self.respond(std::move(response));
          });
        });
  }

  void respond(HttpResponse response) {
    if (state_ > State::kHandling) return;  // it was cut off
    response_ = std::move(response);
    if (!response_.producer) return send_whole();
    context_.request_bytes -= std::exchange(received_, 0);
    if (response_.content_type == kEventStreamType) {
      chunked_ = parser_->can_chunk();
      reuse_ = reuse_ && chunked_;
      send_head(chunked_ ? Length::kChunked : Length::kUntilClose);
    }
    response_.producer->watch([executor = socket_.get_executor(), weak = weak_from_this()] {
      post(executor, weak, [](HttpConnection& self) { self.pump(); });
    });
    pump();
  }

  void send_head(Length length) {
    enter(State::kSending);
    context_.handler.finish(*request_, response_);
    append_head(output_, response_, length, reuse_);
  }

  void send_whole() {
    send_head(Length::kKnown);
    if (request_->method != "HEAD") {
      pieces_.assign(std::move_iterator(response_.more.begin()), std::move_iterator(response_.more.end()));
      if (response_.body.size() > kCopiedBodyBytes) pieces_.push_front(std::exchange(response_.body, {}));
      output_ += response_.body;
    }
    context_.handler.end(*request_, response_.status);
    response_ = {};
    flush();
  }

  void append_body(std::string_view bytes) {
    if (chunked_ && !bytes.empty()) {
      append_chunk(output_, bytes);
    } else {
      output_ += bytes;
    }
  }

  // Nothing is pulled while a write is pending. A slow client thus fills its own output queue and no more,
  // and a busy thread sends many events in one write.
  void pump() {
    if (!response_.producer || writing()) return;
    const bool complete = response_.producer->pull(response_.body);
    if (state_ == State::kHandling) {
      if (!complete) return;
      response_.status = response_.producer->status();
      response_.more = response_.producer->take_more();
      for (auto& header : response_.producer->headers()) response_.headers.push_back(std::move(header));
      if (response_.status != 200) response_.content_type = kJsonType;
      return send_whole();
    }
    escape_line_separators(response_.body);
    append_body(response_.body);
    response_.body.clear();
    if (complete) end_stream();
    flush();
  }

  void end_stream() {
    if (chunked_) append_chunk(output_, {});
    context_.handler.end(*request_, response_.status);
    response_ = {};
  }

  bool writing() const { return !in_flight_.empty(); }

  void flush() {
    if (writing()) return;
    for (; output_.empty() && !pieces_.empty(); pieces_.pop_front()) output_ = std::move(pieces_.front());
    if (output_.empty()) {
      if (state_ == State::kSending && !response_.producer) end_exchange();
      return;
    }
    in_flight_.swap(output_);
    written_ = 0;
    write();
  }

  void write() {
    quiet_ = 0;
    auto done = [self = shared_from_this()](error_code error, size_t count) {
      if (error) return self->close();
      self->guarded([&] { self->on_written(count); });
    };
    const auto rest = asio::buffer(in_flight_) + written_;
    if (tls_) return tls_->async_write_some(rest, std::move(done));
    socket_.async_write_some(rest, std::move(done));
  }

  void on_written(size_t count) {
    written_ += count;
    if (written_ < in_flight_.size()) return write();
    in_flight_.clear();
    pump();
    flush();
  }

  void end_exchange() {
    request_.reset();
    parser_.reset();
    in_flight_.shrink_to_fit();
    output_.shrink_to_fit();
    enter(reuse_ ? State::kIdle : State::kLingering);
    if (reuse_) return parse();
    error_code ignored;
    ignored = socket_.shutdown(Socket::shutdown_send, ignored);
  }

  ConnectionContext& context_;
  Socket socket_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  std::string peer_;
  bool surplus_;  // beyond the limit: it is only told so
  State state_ = State::kIdle;
  double quiet_ = 0;  // seconds since the state changed or a write went on

  std::array<char, kReadBytes> chunk_;
  std::string input_;
  std::optional<RequestParser> parser_;
  std::shared_ptr<HttpRequest> request_;
  size_t received_ = 0;

  HttpResponse response_;
  bool reuse_ = true;
  bool chunked_ = false;
  std::string output_;
  std::list<std::string> pieces_;  // these follow `output_`
  std::string in_flight_;
  size_t written_ = 0;
};

}  // namespace

std::weak_ptr<Connection> start_connection(Socket socket, std::string peer, ConnectionContext& context) {
  const auto connection = std::make_shared<HttpConnection>(std::move(socket), std::move(peer), context);
  connection->start();
  return connection;
}

}  // namespace sluice::server
