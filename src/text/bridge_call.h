// Passing strings to and from the bridge.
#pragma once

#include <bridge.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace sluice::text {

inline SluiceBytes bridge_bytes(std::string_view text) { return {text.data(), text.size()}; }

// Collects what one bridge call writes: its result, or its error message.
class BridgeCall {
 public:
  SluiceOutput output() {
    return {&text_, [](void* text, SluiceBytes bytes) noexcept {
              static_cast<std::string*>(text)->append(bytes.data, bytes.size);
            }};
  }

  // Throws std::runtime_error with the cause if `result` is false or null.
  template <typename Result>
  Result check(Result result) const {
    if (!result) throw std::runtime_error(text_);
    return result;
  }

  std::string text(bool succeeded) {
    check(succeeded);
    return std::move(text_);
  }

 private:
  std::string text_;
};

}  // namespace sluice::text
