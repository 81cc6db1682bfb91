// What became of one request, for its line in the access log.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::server {

struct TokenCounts {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t output = 0;
};

// Any thread may call any method.
class RequestRecord {
 public:
  struct Facts {
    std::string model;
    std::optional<TokenCounts> tokens;
    std::string reason;  // why it was refused or failed
  };

  void set_model(std::string_view model) {
    const std::lock_guard lock(mutex_);
    facts_.model = model;
  }

  void set_tokens(const TokenCounts& tokens) {
    const std::lock_guard lock(mutex_);
    facts_.tokens = tokens;
  }

  void set_reason(std::string_view reason) {
    const std::lock_guard lock(mutex_);
    facts_.reason = reason;
  }

  Facts facts() const {
    const std::lock_guard lock(mutex_);
    return facts_;
  }

 private:
  mutable std::mutex mutex_;
  Facts facts_;
};

}  // namespace sluice::server
