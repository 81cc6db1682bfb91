// Images: from a request's URLs to placeholder tokens in its prompt, and to the embeddings that replace
// those.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <semaphore>

#include "chat/processor.h"
#include "engine/request.h"
#include "llm/memory_quota.h"
#include "llm/multimodal/image_reader.h"
#include "llm/stateless_model.h"
#include "models/vision.h"

namespace sluice::llm {

struct ProcessedImage : std::enable_shared_from_this<ProcessedImage> {
  std::string key;  // a hash of the resized pixels
  models::Grid grid;
  std::shared_ptr<void> held;  // counts its bytes against the quota
  // Only the thread that encodes touches these. It replaces the pixels with the embeddings.
  mutable std::vector<uint8_t> rgb;
  mutable std::vector<float> rows;
};

struct Prompt : chat::Prompt {
  engine::Media media;  // its spans have no values until the images are encoded
  std::vector<std::shared_ptr<const ProcessedImage>> processed_images;  // for each span
};

struct ImageOptions {
  MediaSources sources;
  size_t max_images = 0;   // in one prompt
  size_t cache_bytes = 0;  // agents send every earlier screenshot again with each turn
};

class ImageProcessor {
 public:
  // `backend` may be null if nothing is to be encoded.
  ImageProcessor(std::shared_ptr<const models::Vision> vision, std::unique_ptr<Backend> backend,
                 ImageOptions options);

  // A prompt with a span for each image, refused as soon as those alone pass `max_image_tokens`. Any thread
  // may call it. Throws RequestError. A cache hit saves seconds, which a client can measure, so the cache is
  // keyed by `cache_salt` too.
  Prompt render(const chat::Processor& processor, const Conversation& conversation, size_t max_text_tokens,
                size_t max_image_tokens, std::string_view cache_salt);

  // Gives a prompt of token ids the spans of the request's images. Its placeholders must be those that
  // `render` makes for them.
  void attach(Prompt& prompt, const GenerateRequest& request);

  // For one thread. The encoder's weights are packed when it is first needed.
  std::shared_ptr<const std::vector<float>> encode(const ProcessedImage& processed);

  // Of the cache of images, since the start.
  uint64_t cache_queries() const { return cache_queries_; }
  uint64_t cache_hits() const { return cache_hits_; }

 private:
  struct Entry {
    std::string digest;  // of its file or its uuid, and of what else decides how it is processed
    std::shared_ptr<const ProcessedImage> processed;
  };

  // One of a prompt's files: the processed image if that was cached, and else its bytes.
  struct File {
    std::string digest;
    std::string bytes;
    std::shared_ptr<const ProcessedImage> processed;
  };

  // Where a prompt's images come from. Prompt::images holds indices into `images`.
  struct Source {
    std::span<const Image> images;
    const std::string& kwargs;
    std::string_view cache_salt;
    size_t max_tokens;

    std::string scope() const;  // the start of its images' keys in the cache
  };

  // One for each of `order`. Those with the same bytes are one object.
  std::vector<std::shared_ptr<File>> read_files(const Source& source, std::span<const int> order);
  // Fills Prompt::processed_images.
  void process(const Source& source, Prompt& prompt);
  void add_span(Prompt& prompt, int position, const ProcessedImage& processed) const;
  std::shared_ptr<const ProcessedImage> decode(const Image& image, std::string_view file,
                                               const std::string& kwargs);
  models::Grid grid_for(int height, int width, const std::string& kwargs) const;
  std::shared_ptr<const ProcessedImage> find_cached(const std::string& digest);
  void add_to_cache(const std::string& digest, const std::shared_ptr<const ProcessedImage>& processed);
  size_t bytes_of(const ProcessedImage& processed) const;

  std::shared_ptr<const models::Vision> vision_;
  std::unique_ptr<Backend> backend_;
  ImageOptions options_;
  std::optional<StatelessModel> encoder_;
  std::optional<StatelessModel> merger_;
  MemoryQuota quota_;
  std::counting_semaphore<> decoders_;

  std::mutex mutex_;
  std::list<Entry> lru_;  // the latest first
  std::map<std::string, std::list<Entry>::iterator> by_digest_;
  size_t cached_bytes_ = 0;
  std::atomic<uint64_t> cache_queries_ = 0;
  std::atomic<uint64_t> cache_hits_ = 0;
};

// Keeps `count` of the prompt's tokens from `first`, less any part of an image at either end.
void keep_tokens(Prompt& prompt, int first, int count);

}  // namespace sluice::llm
