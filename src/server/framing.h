// HTTP/1.1 to and from bytes.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/http.h"

namespace sluice::server {

// Reads one request.
class RequestParser {
 public:
  enum class Step { kNeedMore, kHead, kComplete, kFailed };

  explicit RequestParser(size_t max_body_bytes);
  ~RequestParser();

  // Takes bytes off the front of `input`, up to the next step, and fills in `request` as far as it is
  // known.
  Step parse(std::string& input, HttpRequest& request);

  // From kHead on.
  bool done() const;
  bool keep_alive() const;
  bool can_chunk() const;

  // After kFailed.
  int failure_status() const { return failure_status_; }
  const std::string& failure() const { return failure_; }

 private:
  struct Beast;
  void read_head(HttpRequest& request) const;

  std::unique_ptr<Beast> beast_;
  size_t max_body_bytes_;
  bool head_reported_ = false;
  int failure_status_ = 400;
  std::string failure_;
};

enum class Length { kKnown, kChunked, kUntilClose };

void append_head(std::string& out, const HttpResponse& response, Length length, bool keep_alive);
// JSON strings may hold U+0085, U+2028 and U+2029 as they are, but clients that read a stream with Python's
// `splitlines`, as httpx does, would cut an event there. This writes them as escapes.
void escape_line_separators(std::string& events);
// An empty chunk ends the body.
void append_chunk(std::string& out, std::string_view bytes);

}  // namespace sluice::server
