// Carries a reply's bytes from whichever thread writes them to the connection.
#pragma once

#include <memory>
#include <mutex>

#include "server/http.h"

namespace sluice::server {

// Any thread may call any method.
class Outbox {
 public:
  void write(std::string_view bytes) { put(bytes, false, 200); }
  // The status counts only for a body that is not streamed.
  void end(std::string_view bytes, int status = 200) { put(bytes, true, status); }
  // Call it before `end`. It too counts only for a body that is not streamed.
  void add_header(std::string name, std::string value);

  // `work` is released as soon as the client has gone, or has the whole reply.
  static std::shared_ptr<Producer> producer(std::shared_ptr<Outbox> outbox, std::shared_ptr<void> work);

 private:
  class Reader;
  void put(std::string_view bytes, bool ends, int status);

  std::mutex mutex_;
  std::string bytes_;
  bool ended_ = false;
  int status_ = 200;
  Headers headers_;
  std::function<void()> wake_;
};

}  // namespace sluice::server
