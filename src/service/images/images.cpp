#include "service/images/images.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/kv_cache/digest.h"
#include "media/image.h"
#include "sluice/error.h"

namespace sluice::service {
namespace {

// A few kilobytes of file can be the largest image. This is twenty of those, or 600 screens of 1920 by 1080.
constexpr int64_t kMostNewPixels = 1'280'000'000;
// Each may need half a gigabyte.
constexpr int kMostDecoders = 4;
// By open requests, beside the cache.
constexpr size_t kMostHeldBytes = size_t{4} << 30;

template <typename Range>
std::string digest_of(const Range& bytes) {
  const engine::Digest digest = engine::extend({}, bytes);
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

}  // namespace

Images::Images(std::shared_ptr<const models::Vision> vision, Compile compile, ImageOptions options)
    : vision_(std::move(vision)),
      compile_(std::move(compile)),
      options_(std::move(options)),
      held_("image data", options_.cache_bytes + kMostHeldBytes),
      decoders_(kMostDecoders) {}

size_t Images::bytes_of(const Picture& picture) const {
  const size_t side = static_cast<size_t>(vision_->patch) * vision_->merge;
  return picture.grid.cells() * std::max(side * side * media::Pixels::kChannels,
                                         vision_->merger.nodes().back().width * sizeof(float));
}

std::shared_ptr<const Picture> Images::recall(const std::string& file_digest) {
  const std::lock_guard lock(mutex_);
  const auto found = by_digest_.find(file_digest);
  if (found == by_digest_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found->second);
  return found->second->picture;
}

void Images::remember(const File& file) {
  const std::lock_guard lock(mutex_);
  if (by_digest_.contains(file.digest)) return;
  recent_.push_front({file.digest, file.picture});
  by_digest_[file.digest] = recent_.begin();
  for (recent_bytes_ += bytes_of(*file.picture); recent_bytes_ > options_.cache_bytes; recent_.pop_back()) {
    recent_bytes_ -= bytes_of(*recent_.back().picture);
    by_digest_.erase(recent_.back().file_digest);
  }
}

std::vector<std::shared_ptr<Images::File>> Images::read_files(std::span<const Image> images,
                                                              std::span<const int> order,
                                                              std::string_view cache_salt) {
  ImageReader reader(options_.sources);
  std::map<std::string, std::shared_ptr<File>> distinct;
  std::vector<std::shared_ptr<File>> files;
  int64_t new_pixels = 0;
  for (const int index : order) {
    std::string bytes = reader.read(images[index]);
    const std::string digest = digest_of(cache_salt) + digest_of(bytes);
    std::shared_ptr<File>& file = distinct[digest];
    if (!file) {
      file = std::make_shared<File>(File{.digest = digest, .picture = recall(digest)});
      if (!file->picture) file->bytes = std::move(bytes);
      new_pixels += media::count_pixels(file->bytes);
    }
    if (new_pixels > kMostNewPixels) {
      const std::string& field = images[index].field;
      throw RequestError(
          field, fmt::format("{} brings the prompt's new images to {} pixels, but the limit is {}", field,
                             new_pixels, kMostNewPixels));
    }
    files.push_back(file);
  }
  return files;
}

std::shared_ptr<const Picture> Images::decode(const Image& image, std::string_view file) {
  decoders_.acquire();
  const std::shared_ptr<void> turn(nullptr, [this](void* /*null*/) { decoders_.release(); });
  auto picture = std::make_shared<Picture>();
  try {
    const media::Pixels pixels = media::decode_image(file);
    const models::Grid grid = picture->grid = vision_->grid_for(pixels.height, pixels.width);
    const int side = vision_->patch * vision_->merge;
    picture->rgb = media::resized(pixels, grid.rows * side, grid.columns * side).rgb;
    picture->key = digest_of(picture->rgb) + std::to_string(grid.columns);
  } catch (const media::BadMedia& error) {
    throw RequestError(image.field, fmt::format("{} {}", image.field, error.what()));
  }
  picture->held = held_.hold(bytes_of(*picture));
  return picture;
}

Prompt Images::render(const chat::Processor& processor, const Conversation& conversation,
                      size_t most_text_tokens, size_t most_image_tokens, std::string_view cache_salt) {
  const models::Vision& vision = *vision_;
  if (conversation.images.size() > options_.max_images) {
    throw RequestError("",
                       fmt::format("the prompt has {} images, but the limit (--limit-mm-per-prompt) is {}",
                                   conversation.images.size(), options_.max_images));
  }
  std::string spelling;
  for (const Token token : {vision.open, vision.placeholder, vision.close})
    spelling += processor.tokenizer().piece(token);
  Prompt prompt{processor.render(conversation, spelling, most_text_tokens), {.filler = vision.filler}};
  if (std::ranges::count(prompt.tokens, vision.placeholder) != std::ssize(prompt.images))
    throw RequestError("", "the prompt's text spells the token that stands for an image; take it out");

  size_t image_tokens = 0;
  std::vector<Token>& tokens = prompt.tokens;
  auto next = tokens.begin();
  const std::vector<std::shared_ptr<File>> files = read_files(conversation.images, prompt.images, cache_salt);
  size_t own_bytes = 0;
  for (size_t index = 0; index < files.size(); ++index) {
    File& file = *files[index];
    if (!file.picture) {
      held_.check_room(own_bytes);
      file.picture = decode(conversation.images[prompt.images[index]], std::exchange(file.bytes, {}));
      remember(file);
    }
    const Picture& picture = *prompt.pictures.emplace_back(file.picture);
    own_bytes += bytes_of(picture);
    const int rows = picture.grid.cells();
    image_tokens += rows;
    if (image_tokens > most_image_tokens) {
      throw RequestError(
          "", fmt::format("prompt is too long: {} tokens > {} maximum", image_tokens, most_image_tokens),
          ErrorKind::kContextOverflow);
    }
    next = tokens.insert(std::find(next, tokens.end(), vision.placeholder), rows - 1, vision.placeholder);
    const auto position = static_cast<int>(next - tokens.begin());
    next += rows;
    for (int& hint : prompt.snapshot_hints) hint += hint > position ? rows - 1 : 0;
    prompt.media.spans.push_back({.position = position,
                                  .rows = rows,
                                  .width = vision.merger.nodes().back().width,
                                  .grid_columns = picture.grid.columns,
                                  .bidirectional = vision.bidirectional});
    prompt.media.keys.push_back(picture.key);
  }
  return prompt;
}

std::shared_ptr<const std::vector<float>> Images::encode(const Picture& picture) {
  // The rows keep their picture, so that its bytes count for as long as a sequence has them.
  std::shared_ptr<const std::vector<float>> encoded(picture.shared_from_this(), &picture.rows);
  if (!encoded->empty()) return encoded;
  const int patches = vision_->merge * vision_->merge;
  if (!encoder_) encoder_.emplace(vision_->encoder, vision_->max_tokens * patches, compile_);
  if (!merger_) merger_.emplace(vision_->merger, vision_->max_tokens, compile_);
  const int cells = picture.grid.cells();
  std::vector<float> rows =
      encoder_->run(models::patch_rows(*vision_, picture.rgb, picture.grid), cells * patches);
  picture.rows = merger_->run(std::move(rows), cells);
  picture.rgb = std::vector<uint8_t>();
  return encoded;
}

void keep_tokens(Prompt& prompt, int first, int count) {
  const engine::Media media = std::exchange(prompt.media, {.filler = prompt.media.filler});
  const auto pictures = std::exchange(prompt.pictures, {});
  int end = first + count;
  if (const InputEmbeds* cut = embeds_at(media.spans, end)) end = cut->position;
  if (const InputEmbeds* cut = embeds_at(media.spans, first); cut != nullptr && cut->position < first)
    first = cut->end();
  end = std::max(first, end);
  prompt.tokens = {prompt.tokens.begin() + first, prompt.tokens.begin() + end};
  for (size_t index = 0; index < pictures.size(); ++index) {
    if (media.spans[index].position < first || media.spans[index].end() > end) continue;
    prompt.media.spans.emplace_back(media.spans[index]).position -= first;
    prompt.media.keys.push_back(media.keys[index]);
    prompt.pictures.push_back(pictures[index]);
  }
}

}  // namespace sluice::service
