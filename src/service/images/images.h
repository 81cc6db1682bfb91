// A model's images: from a request's URLs to spans of its prompt, and to the rows of those.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <semaphore>

#include "models/vision.h"
#include "service/given_rows.h"
#include "service/held_bytes.h"
#include "service/images/sources.h"
#include "service/service.h"

namespace sluice::service {

struct Picture : std::enable_shared_from_this<Picture> {
  std::string key;  // follows from the resized pixels
  models::Grid grid;
  std::shared_ptr<void> held;  // counts its bytes
  // Only the thread that encodes touches these. It turns the one into the other.
  mutable std::vector<uint8_t> rgb;
  mutable std::vector<float> rows;
};

struct ImageOptions {
  MediaSources sources;
  size_t max_images = 0;   // in one prompt
  size_t cache_bytes = 0;  // agents send every earlier screenshot again with each turn
};

class Images {
 public:
  Images(std::shared_ptr<const models::Vision> vision, Compile compile, ImageOptions options);

  // A prompt with a span for each image, refused as soon as those alone pass `most_image_tokens`. Any thread
  // may call it. Throws RequestError. A kept picture saves seconds, which a client can measure, so it is used
  // only under the `cache_salt` that it came with.
  Prompt render(const chat::Processor& processor, const Conversation& conversation, size_t most_text_tokens,
                size_t most_image_tokens, std::string_view cache_salt);

  // For one thread. The encoder's weights are packed when it is first needed.
  std::shared_ptr<const std::vector<float>> encode(const Picture& picture);

 private:
  struct Entry {
    std::string file_digest;
    std::shared_ptr<const Picture> picture;
  };

  // One of a prompt's files: its picture if that was kept, and else its bytes.
  struct File {
    std::string digest;
    std::string bytes;
    std::shared_ptr<const Picture> picture;
  };

  // One for each of `order`. Those with the same bytes are one object.
  std::vector<std::shared_ptr<File>> read_files(std::span<const Image> images, std::span<const int> order,
                                                std::string_view cache_salt);
  std::shared_ptr<const Picture> decode(const Image& image, std::string_view file);
  std::shared_ptr<const Picture> recall(const std::string& file_digest);
  void remember(const File& file);
  size_t bytes_of(const Picture& picture) const;

  std::shared_ptr<const models::Vision> vision_;
  Compile compile_;
  ImageOptions options_;
  std::optional<GivenRowsProgram> encoder_;
  std::optional<GivenRowsProgram> merger_;
  HeldBytes held_;
  std::counting_semaphore<> decoders_;

  std::mutex mutex_;
  std::list<Entry> recent_;  // the latest first
  std::map<std::string, std::list<Entry>::iterator> by_digest_;
  size_t recent_bytes_ = 0;
};

// Keeps `count` of the prompt's tokens from `first`, less any part of an image at either end.
void keep_tokens(Prompt& prompt, int first, int count);

}  // namespace sluice::service
