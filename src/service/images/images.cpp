#include "service/images/images.h"

#include <fmt/core.h>

#include <algorithm>

#include "conversation/error.h"
#include "engine/cache/digest.h"
#include "media/image.h"

namespace sluice::service {
namespace {

template <typename Range>
std::string digest_of(const Range& bytes) {
  const engine::Digest digest = engine::extend({}, bytes);
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

}  // namespace

size_t Images::bytes_of(const Picture& picture) const {
  const size_t side = static_cast<size_t>(vision_->patch) * vision_->merge;
  return picture.grid.cells() * std::max(side * side * media::Pixels::kChannels,
                                         vision_->merger.nodes().back().width * sizeof(float));
}

std::shared_ptr<const Picture> Images::open(const Image& image) {
  const std::string file = read_image_file(image, options_.sources);
  const std::string digest = digest_of(file);
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = std::ranges::find(recent_, digest, &Entry::file_digest); found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
      return found->picture;
    }
  }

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

  const std::lock_guard lock(mutex_);
  recent_.push_front({digest, picture});
  for (recent_bytes_ += bytes_of(*picture); recent_bytes_ > options_.cache_bytes; recent_.pop_back())
    recent_bytes_ -= bytes_of(*recent_.back().picture);
  return picture;
}

Prompt Images::render(const chat::Processor& processor, const Conversation& conversation,
                      size_t most_text_tokens, size_t most_image_tokens) {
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
  for (const int index : prompt.images) {
    const Picture& picture = *prompt.pictures.emplace_back(open(conversation.images[index]));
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
    for (int& hint : prompt.checkpoint_hints) hint += hint > position ? rows - 1 : 0;
    prompt.media.spans.push_back({.position = position,
                                  .rows = rows,
                                  .width = vision.merger.nodes().back().width,
                                  .grid_columns = picture.grid.columns,
                                  .whole = vision.whole});
    prompt.media.keys.push_back(picture.key);
  }
  return prompt;
}

std::shared_ptr<const std::vector<float>> Images::encode(const Picture& picture) {
  if (picture.rows) return picture.rows;
  const int patches = vision_->merge * vision_->merge;
  if (!encoder_) encoder_.emplace(vision_->encoder, vision_->max_tokens * patches, compile_);
  if (!merger_) merger_.emplace(vision_->merger, vision_->max_tokens, compile_);
  const int cells = picture.grid.cells();
  std::vector<float> rows =
      encoder_->run(models::patch_rows(*vision_, picture.rgb, picture.grid), cells * patches);
  picture.rows = std::make_shared<std::vector<float>>(merger_->run(std::move(rows), cells));
  picture.rgb = std::vector<uint8_t>();
  return picture.rows;
}

void keep_tokens(Prompt& prompt, int first, int count) {
  const engine::Media media = std::exchange(prompt.media, {.filler = prompt.media.filler});
  const auto pictures = std::exchange(prompt.pictures, {});
  int end = first + count;
  if (const GivenSpan* cut = span_at(media.spans, end)) end = cut->position;
  if (const GivenSpan* cut = span_at(media.spans, first); cut != nullptr && cut->position < first)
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
