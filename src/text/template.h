// A Jinja template, rendered as `transformers` renders chat templates. Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

struct SluiceTemplate;

namespace sluice::text {

class TemplateTooCostly : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Template {
 public:
  // A few seconds of rendering.
  static constexpr uint64_t kMaxSteps = 100'000'000;

  // Throws std::runtime_error, with the line, for bad syntax.
  explicit Template(std::string_view source, uint64_t max_steps = kMaxSteps);

  // `context` is a JSON object of the variables. Throws std::runtime_error with the template's error message,
  // or TemplateTooCostly after `max_steps` or 128 MiB of output.
  std::string render(std::string_view context) const;

 private:
  std::shared_ptr<SluiceTemplate> handle_;
  uint64_t max_steps_;
};

// The local time in a strftime format.
std::string format_now(const char* format);

}  // namespace sluice::text
