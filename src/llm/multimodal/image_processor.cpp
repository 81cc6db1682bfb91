#include "llm/multimodal/image_processor.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/kv_cache/digest.h"
#include "media/image.h"
#include "models/config.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

// A few kilobytes of file can be the largest image. This is twenty of those, or 600 screens of 1920 by 1080.
constexpr int64_t kMaxNewPixels = 1'280'000'000;
// Each may need half a gigabyte.
constexpr int kMaxDecoders = 4;
// By open requests, beside the cache.
constexpr size_t kMaxHeldBytes = size_t{4} << 30;

template <typename Range>
std::string digest_of(const Range& bytes) {
  const engine::Digest digest = engine::extend({}, bytes);
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

}  // namespace

ImageProcessor::ImageProcessor(std::shared_ptr<const models::Vision> vision, std::unique_ptr<Backend> backend,
                               ImageOptions options)
    : vision_(std::move(vision)),
      backend_(std::move(backend)),
      options_(std::move(options)),
      quota_("image data", options_.cache_bytes + kMaxHeldBytes),
      decoders_(kMaxDecoders) {}

size_t ImageProcessor::bytes_of(const ProcessedImage& processed) const {
  const size_t side = static_cast<size_t>(vision_->patch) * vision_->merge;
  return processed.grid.cells() * std::max(side * side * media::Pixels::kChannels,
                                           vision_->merger.nodes().back().width * sizeof(float));
}

std::shared_ptr<const ProcessedImage> ImageProcessor::find_cached(const std::string& file_digest) {
  const std::lock_guard lock(mutex_);
  const auto found = by_digest_.find(file_digest);
  ++cache_queries_;
  if (found == by_digest_.end()) return nullptr;
  ++cache_hits_;
  lru_.splice(lru_.begin(), lru_, found->second);
  return found->second->processed;
}

void ImageProcessor::add_to_cache(const File& file) {
  const std::lock_guard lock(mutex_);
  if (by_digest_.contains(file.digest)) return;
  lru_.push_front({file.digest, file.processed});
  by_digest_[file.digest] = lru_.begin();
  for (cached_bytes_ += bytes_of(*file.processed); cached_bytes_ > options_.cache_bytes; lru_.pop_back()) {
    cached_bytes_ -= bytes_of(*lru_.back().processed);
    by_digest_.erase(lru_.back().file_digest);
  }
}

std::vector<std::shared_ptr<ImageProcessor::File>> ImageProcessor::read_files(
    const Conversation& conversation, std::span<const int> order, std::string_view cache_salt) {
  const std::vector<Image>& images = conversation.images;
  ImageReader reader(options_.sources);
  std::map<std::string, std::shared_ptr<File>> distinct;
  std::vector<std::shared_ptr<File>> files;
  int64_t new_pixels = 0;
  for (const int index : order) {
    std::string bytes = reader.read(images[index]);
    const std::string digest =
        digest_of(cache_salt) + digest_of(conversation.mm_processor_kwargs) + digest_of(bytes);
    std::shared_ptr<File>& file = distinct[digest];
    if (!file) {
      file = std::make_shared<File>(File{.digest = digest, .processed = find_cached(digest)});
      if (!file->processed) file->bytes = std::move(bytes);
      new_pixels += media::count_pixels(file->bytes);
    }
    if (new_pixels > kMaxNewPixels) {
      const std::string& field = images[index].field;
      throw RequestError(
          field, fmt::format("{} brings the prompt's new images to {} pixels, but the limit is {}", field,
                             new_pixels, kMaxNewPixels));
    }
    files.push_back(file);
  }
  return files;
}

models::Grid ImageProcessor::grid_for(int height, int width, const std::string& kwargs) const {
  if (kwargs.empty() || !vision_->grid_with_kwargs) return vision_->grid_for(height, width);
  const std::string field = "mm_processor_kwargs";
  models::Grid grid;
  try {
    grid = vision_->grid_with_kwargs(height, width, models::Config(kwargs, field));
  } catch (const std::runtime_error& error) {
    throw RequestError(field, error.what());
  }
  if (grid.cells() <= vision_->max_tokens) return grid;
  throw RequestError(
      field, fmt::format("{} gives an image {} tokens, but the limit (--mm-processor-kwargs) is {}", field,
                         grid.cells(), vision_->max_tokens));
}

std::shared_ptr<const ProcessedImage> ImageProcessor::decode(const Image& image, std::string_view file,
                                                             const std::string& kwargs) {
  decoders_.acquire();
  const std::shared_ptr<void> turn(nullptr, [this](void* /*null*/) { decoders_.release(); });
  auto processed = std::make_shared<ProcessedImage>();
  try {
    const media::Pixels pixels = media::decode_image(file);
    const models::Grid grid = processed->grid = grid_for(pixels.height, pixels.width, kwargs);
    const int side = vision_->patch * vision_->merge;
    processed->rgb = media::resized(pixels, grid.rows * side, grid.columns * side).rgb;
    processed->key = digest_of(processed->rgb) + std::to_string(grid.columns);
  } catch (const media::BadMedia& error) {
    throw RequestError(image.field, fmt::format("{} {}", image.field, error.what()));
  }
  processed->held = quota_.hold(bytes_of(*processed));
  return processed;
}

Prompt ImageProcessor::render(const chat::Processor& processor, const Conversation& conversation,
                              size_t max_text_tokens, size_t max_image_tokens, std::string_view cache_salt) {
  const models::Vision& vision = *vision_;
  if (conversation.images.size() > options_.max_images) {
    throw RequestError("",
                       fmt::format("the prompt has {} images, but the limit (--limit-mm-per-prompt) is {}",
                                   conversation.images.size(), options_.max_images));
  }
  std::string spelling;
  for (const Token token : {vision.open, vision.placeholder, vision.close})
    spelling += processor.tokenizer().piece(token);
  Prompt prompt{processor.render(conversation, spelling, max_text_tokens),
                {.placeholder_token = vision.placeholder_token}};
  if (std::ranges::count(prompt.tokens, vision.placeholder) != std::ssize(prompt.images))
    throw RequestError("", "the prompt's text spells the token that stands for an image; take it out");

  size_t image_tokens = 0;
  std::vector<Token>& tokens = prompt.tokens;
  auto next = tokens.begin();
  const std::vector<std::shared_ptr<File>> files = read_files(conversation, prompt.images, cache_salt);
  size_t own_bytes = 0;
  for (size_t index = 0; index < files.size(); ++index) {
    File& file = *files[index];
    if (!file.processed) {
      quota_.check_room(own_bytes);
      file.processed = decode(conversation.images[prompt.images[index]], std::exchange(file.bytes, {}),
                              conversation.mm_processor_kwargs);
      add_to_cache(file);
    }
    const ProcessedImage& processed = *prompt.processed_images.emplace_back(file.processed);
    own_bytes += bytes_of(processed);
    const int rows = processed.grid.cells();
    image_tokens += rows;
    if (image_tokens > max_image_tokens) {
      throw RequestError(
          "", fmt::format("prompt is too long: {} tokens > {} maximum", image_tokens, max_image_tokens),
          ErrorKind::kContextOverflow);
    }
    next = tokens.insert(std::find(next, tokens.end(), vision.placeholder), rows - 1, vision.placeholder);
    const auto position = static_cast<int>(next - tokens.begin());
    next += rows;
    for (int& hint : prompt.snapshot_hints) hint += hint > position ? rows - 1 : 0;
    prompt.media.inputs_embeds.push_back({.position = position,
                                          .rows = rows,
                                          .width = vision.merger.nodes().back().width,
                                          .grid_columns = processed.grid.columns,
                                          .bidirectional = vision.bidirectional});
    prompt.media.hashes.push_back(processed.key);
  }
  return prompt;
}

std::shared_ptr<const std::vector<float>> ImageProcessor::encode(const ProcessedImage& processed) {
  // The embeddings keep their image alive, so that its bytes count for as long as a sequence has them.
  std::shared_ptr<const std::vector<float>> encoded(processed.shared_from_this(), &processed.rows);
  if (!encoded->empty()) return encoded;
  const int patches = vision_->merge * vision_->merge;
  if (!encoder_) encoder_.emplace(*backend_, vision_->encoder, vision_->max_tokens * patches);
  if (!merger_) merger_.emplace(*backend_, vision_->merger, vision_->max_tokens);
  const int cells = processed.grid.cells();
  std::vector<float> rows =
      encoder_->run(models::patch_rows(*vision_, processed.rgb, processed.grid), cells * patches);
  processed.rows = merger_->run(std::move(rows), cells);
  processed.rgb = std::vector<uint8_t>();
  return encoded;
}

void keep_tokens(Prompt& prompt, int first, int count) {
  const engine::Media media =
      std::exchange(prompt.media, {.placeholder_token = prompt.media.placeholder_token});
  const auto processed_images = std::exchange(prompt.processed_images, {});
  int end = first + count;
  if (const InputEmbeds* cut = embeds_at(media.inputs_embeds, end)) end = cut->position;
  if (const InputEmbeds* cut = embeds_at(media.inputs_embeds, first); cut != nullptr && cut->position < first)
    first = cut->end();
  end = std::max(first, end);
  prompt.tokens = {prompt.tokens.begin() + first, prompt.tokens.begin() + end};
  for (size_t index = 0; index < processed_images.size(); ++index) {
    if (media.inputs_embeds[index].position < first || media.inputs_embeds[index].end() > end) continue;
    prompt.media.inputs_embeds.emplace_back(media.inputs_embeds[index]).position -= first;
    prompt.media.hashes.push_back(media.hashes[index]);
    prompt.processed_images.push_back(processed_images[index]);
  }
}

}  // namespace sluice::llm
