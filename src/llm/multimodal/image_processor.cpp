#include "llm/multimodal/image_processor.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "engine/kv_cache/digest.h"
#include "llm/validation/checks.h"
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

std::string uuid_key(const Image& image) { return "uuid" + digest_of(image.uuid); }

}  // namespace

ImageProcessor::ImageProcessor(std::shared_ptr<const models::Vision> vision, std::unique_ptr<Backend> backend,
                               ImageOptions options)
    : vision_(std::move(vision)),
      backend_(std::move(backend)),
      options_(std::move(options)),
      quota_("image data", options_.cache_bytes + kMaxHeldBytes),
      decoders_(kMaxDecoders) {}

std::string ImageProcessor::Source::scope() const { return digest_of(cache_salt) + digest_of(kwargs); }

size_t ImageProcessor::bytes_of(const ProcessedImage& processed) const {
  const size_t side = static_cast<size_t>(vision_->patch) * vision_->merge;
  return processed.grid.cells() * std::max(side * side * media::Pixels::kChannels,
                                           vision_->merger.nodes().back().width * sizeof(float));
}

std::shared_ptr<const ProcessedImage> ImageProcessor::find_cached(const std::string& digest) {
  const std::lock_guard lock(mutex_);
  const auto found = by_digest_.find(digest);
  ++cache_queries_;
  if (found == by_digest_.end()) return nullptr;
  ++cache_hits_;
  lru_.splice(lru_.begin(), lru_, found->second);
  return found->second->processed;
}

void ImageProcessor::add_to_cache(const std::string& digest,
                                  const std::shared_ptr<const ProcessedImage>& processed) {
  const std::lock_guard lock(mutex_);
  if (const auto old = by_digest_.find(digest); old != by_digest_.end()) {
    cached_bytes_ -= bytes_of(*old->second->processed);
    lru_.erase(old->second);
  }
  lru_.push_front({digest, processed});
  by_digest_[digest] = lru_.begin();
  for (cached_bytes_ += bytes_of(*processed); cached_bytes_ > options_.cache_bytes; lru_.pop_back()) {
    cached_bytes_ -= bytes_of(*lru_.back().processed);
    by_digest_.erase(lru_.back().digest);
  }
}

std::vector<std::shared_ptr<ImageProcessor::File>> ImageProcessor::read_files(const Source& source,
                                                                              std::span<const int> order) {
  const std::span<const Image> images = source.images;
  const std::string scope = source.scope();
  ImageReader reader(options_.sources);
  std::map<std::string, std::shared_ptr<File>> distinct;
  std::vector<std::shared_ptr<File>> files;
  int64_t new_pixels = 0;
  for (const int index : order) {
    if (const Image& image = images[index]; image.url.empty() && !image.uuid.empty()) {
      std::shared_ptr<File>& named = distinct[uuid_key(image)];
      if (!named) named = std::make_shared<File>(File{.processed = find_cached(scope + uuid_key(image))});
      if (named->digest.empty() && !named->processed)
        refuse(image.field, "an image with its data, as none with its uuid is in the cache",
               quote(image.uuid));
      files.push_back(named);
      continue;
    }
    std::string bytes = reader.read(images[index]);
    const std::string digest = scope + digest_of(bytes);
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
    if (!images[index].uuid.empty()) distinct[uuid_key(images[index])] = file;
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

void ImageProcessor::process(const Source& source, Prompt& prompt) {
  if (source.images.size() > options_.max_images) {
    throw RequestError("",
                       fmt::format("the prompt has {} images, but the limit (--limit-mm-per-prompt) is {}",
                                   source.images.size(), options_.max_images));
  }
  const std::vector<std::shared_ptr<File>> files = read_files(source, prompt.images);
  size_t tokens = 0;
  size_t own_bytes = 0;
  for (size_t index = 0; index < files.size(); ++index) {
    File& file = *files[index];
    const Image& image = source.images[prompt.images[index]];
    if (!file.processed) {
      quota_.check_room(own_bytes);
      file.processed = decode(image, std::exchange(file.bytes, {}), source.kwargs);
      add_to_cache(file.digest, file.processed);
    }
    if (!image.uuid.empty()) add_to_cache(source.scope() + uuid_key(image), file.processed);
    const ProcessedImage& processed = *prompt.processed_images.emplace_back(file.processed);
    own_bytes += bytes_of(processed);
    tokens += processed.grid.cells();
    if (tokens > source.max_tokens) {
      throw RequestError("",
                         fmt::format("prompt is too long: {} tokens > {} maximum", tokens, source.max_tokens),
                         ErrorKind::kContextOverflow);
    }
  }
}

void ImageProcessor::add_span(Prompt& prompt, int position, const ProcessedImage& processed) const {
  prompt.media.placeholder_token = vision_->placeholder_token;
  prompt.media.inputs_embeds.push_back({.position = position,
                                        .rows = processed.grid.cells(),
                                        .width = vision_->merger.nodes().back().width,
                                        .grid_columns = processed.grid.columns,
                                        .bidirectional = vision_->bidirectional});
  prompt.media.hashes.push_back(processed.key);
}

Prompt ImageProcessor::render(const chat::Processor& processor, const Conversation& conversation,
                              size_t max_text_tokens, size_t max_image_tokens, std::string_view cache_salt) {
  const models::Vision& vision = *vision_;
  std::string spelling;
  for (const Token token : {vision.open, vision.placeholder, vision.close})
    spelling += processor.tokenizer().piece(token);
  Prompt prompt{processor.render(conversation, spelling, max_text_tokens)};
  if (std::ranges::count(prompt.tokens, vision.placeholder) != std::ssize(prompt.images))
    throw RequestError("", "the prompt's text spells the token that stands for an image; take it out");
  process({conversation.images, conversation.mm_processor_kwargs, cache_salt, max_image_tokens}, prompt);

  std::vector<Token>& tokens = prompt.tokens;
  auto next = tokens.begin();
  for (const std::shared_ptr<const ProcessedImage>& processed : prompt.processed_images) {
    const int rows = processed->grid.cells();
    next = tokens.insert(std::find(next, tokens.end(), vision.placeholder), rows - 1, vision.placeholder);
    const auto position = static_cast<int>(next - tokens.begin());
    next += rows;
    for (int& hint : prompt.snapshot_hints) hint += hint > position ? rows - 1 : 0;
    add_span(prompt, position, *processed);
  }
  return prompt;
}

void ImageProcessor::attach(Prompt& prompt, const GenerateRequest& request) {
  const std::vector<Token>& tokens = prompt.tokens;
  prompt.images.resize(request.images.size());
  std::iota(prompt.images.begin(), prompt.images.end(), 0);
  process({request.images, request.mm_processor_kwargs, request.cache_salt, tokens.size()}, prompt);

  const Token placeholder = vision_->placeholder;
  auto end = tokens.begin();
  for (size_t index = 0; const std::shared_ptr<const ProcessedImage>& processed : prompt.processed_images) {
    const auto first = std::find(end, tokens.end(), placeholder);
    end = std::find_if(first, tokens.end(), [&](Token token) { return token != placeholder; });
    if (end - first != processed->grid.cells()) {
      refuse(request.images[index].field,
             fmt::format("an image of the {} tokens that the prompt has for it", end - first),
             fmt::format("one of {}", processed->grid.cells()));
    }
    add_span(prompt, static_cast<int>(first - tokens.begin()), *processed);
    ++index;
  }
  if (std::find(end, tokens.end(), placeholder) != tokens.end())
    refuse("images", "one for each place that the prompt has", std::to_string(request.images.size()));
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
  const std::vector<int> images = std::exchange(prompt.images, {});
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
    prompt.images.push_back(images[index]);
  }
}

}  // namespace sluice::llm
