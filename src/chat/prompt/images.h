// An image passes through the chat template as a unique plain-text marker. It therefore keeps its position in
// any message, tool results included, even when messages are merged.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/conversation.h"

namespace sluice::chat {

// Replaces each marker with the model's `placeholder`, and adjusts `offsets` into `text` to match. Returns
// the images' indices in prompt order.
std::vector<int> insert_image_placeholders(std::span<const Image> images, std::string_view placeholder,
                                           std::string& text, std::vector<size_t>& offsets);

}  // namespace sluice::chat
