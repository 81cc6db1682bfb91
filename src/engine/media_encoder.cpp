#include "engine/media_encoder.h"

#include <algorithm>
#include <utility>

#include "base/current_error.h"
#include "engine/clock.h"

namespace sluice::engine {

std::shared_ptr<const Encoding> MediaEncoder::start(const Media& media, int position) {
  std::vector<std::pair<size_t, Media::Encoder>> inputs;
  for (size_t index = 0; index < media.encoders.size(); ++index) {
    const InputEmbeds& embeds = media.inputs_embeds.at(index);
    if (!embeds.values && embeds.end() > position) inputs.emplace_back(index, media.encoders[index]);
  }
  if (inputs.empty()) return nullptr;
  if (!thread_) thread_.emplace(1);
  auto encoding = std::make_shared<Encoding>();
  thread_->post([this, wanted = std::weak_ptr(encoding), inputs = std::move(inputs), job = jobs_.start()] {
    std::vector<std::pair<size_t, Media::Values>> values;
    std::optional<std::string> error;
    try {
      for (const auto& [index, encode] : inputs) {
        if (wanted.expired()) break;
        busy_since_ = steady_seconds();
        values.emplace_back(index, encode());
      }
    } catch (...) {
      error = current_error();
    }
    busy_since_ = kIdle;
    if (const std::shared_ptr<Encoding> result = wanted.lock()) {
      result->values = std::move(values);
      result->error = std::move(error);
      result->is_done = true;
    }
  });
  return encoding;
}

double MediaEncoder::busy_seconds() const { return std::max(0.0, steady_seconds() - busy_since_); }

}  // namespace sluice::engine
