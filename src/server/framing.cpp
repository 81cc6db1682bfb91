#include "server/framing.h"

#include <fmt/core.h>

#include <boost/algorithm/string/replace.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>

namespace sluice::server {
namespace {

namespace http = boost::beast::http;

constexpr uint32_t kMaxHeadBytes = 60 << 10;  // Beast holds a field's length in 16 bits

}  // namespace

struct RequestParser::Beast {
  http::request_parser<http::string_body> parser;
};

RequestParser::RequestParser(size_t max_body_bytes)
    : beast_(std::make_unique<Beast>()), max_body_bytes_(max_body_bytes) {
  beast_->parser.header_limit(kMaxHeadBytes);
  beast_->parser.body_limit(max_body_bytes);
}

RequestParser::~RequestParser() = default;

bool RequestParser::done() const { return beast_->parser.is_done(); }
bool RequestParser::keep_alive() const { return beast_->parser.keep_alive(); }
bool RequestParser::can_chunk() const { return beast_->parser.get().version() >= 11; }

void RequestParser::read_head(HttpRequest& request) const {
  const auto& message = beast_->parser.get();
  const std::string_view target = message.target();
  request.method = std::string_view(message.method_string());
  request.path = target.substr(0, target.find('?'));
  request.query = target.substr(std::min(target.size(), request.path.size() + 1));
  for (const auto& field : message) {
    std::string name(field.name_string());
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    request.headers.emplace_back(std::move(name), std::string(field.value()));
  }
}

RequestParser::Step RequestParser::parse(std::string& input, HttpRequest& request) {
  auto& parser = beast_->parser;
  while (!parser.is_done()) {
    if (input.empty()) return Step::kNeedMore;
    boost::system::error_code error;
    input.erase(0, parser.put(boost::asio::buffer(input), error));
    if (error == http::error::need_more) return Step::kNeedMore;
    if (!head_reported_ && (error || parser.is_header_done())) read_head(request);
    if (error) {
      failure_ = "the request is not valid HTTP: " + error.message();
      if (error == http::error::body_limit) {
        failure_status_ = 413;
        failure_ =
            fmt::format("the body is larger than the limit (--max-body-bytes) of {} bytes", max_body_bytes_);
      } else if (error == http::error::header_limit) {
        failure_status_ = 431;
        failure_ = fmt::format("the headers are larger than the limit of {} bytes", kMaxHeadBytes);
      }
      return Step::kFailed;
    }
    if (parser.is_header_done() && !std::exchange(head_reported_, true)) return Step::kHead;
  }
  request.body = std::move(parser.get().body());
  return Step::kComplete;
}

void append_head(std::string& out, const HttpResponse& response, Length length, bool keep_alive) {
  const std::string_view reason = http::obsolete_reason(http::int_to_status(response.status));
  out += fmt::format("HTTP/1.1 {} {}\r\nServer: sluice\r\nContent-Type: {}\r\n", response.status, reason,
                     response.content_type);
  for (const auto& [name, value] : response.headers) out += fmt::format("{}: {}\r\n", name, value);
  if (length == Length::kKnown) {
    out += fmt::format("Content-Length: {}\r\n", response.body_size());
  } else {
    out += "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
  }
  if (length == Length::kChunked) out += "Transfer-Encoding: chunked\r\n";
  out += keep_alive ? "Connection: keep-alive\r\n\r\n" : "Connection: close\r\n\r\n";
}

void escape_line_separators(std::string& events) {
  for (const auto& [raw, escaped] : {std::pair<std::string_view, std::string_view>{"\xC2\x85", "\\u0085"},
                                     {"\xE2\x80\xA8", "\\u2028"},
                                     {"\xE2\x80\xA9", "\\u2029"}}) {
    if (events.find(raw) != std::string::npos) events = boost::replace_all_copy(events, raw, escaped);
  }
}

void append_chunk(std::string& out, std::string_view bytes) {
  out += fmt::format("{:x}\r\n", bytes.size());
  out += bytes;
  out += "\r\n";
}

}  // namespace sluice::server
