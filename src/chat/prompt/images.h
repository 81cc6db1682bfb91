// An image passes through the template as its marker, which is plain text. So it keeps its place wherever a
// message may be, in a tool's result too, and however messages are folded.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/conversation.h"

namespace sluice::chat {

// Puts `spelling` in place of each marker, and moves `offsets` into `text` along. Returns the images' indices
// in the order found.
std::vector<int> spell_images(std::span<const Image> images, std::string_view spelling, std::string& text,
                              std::vector<size_t>& offsets);

}  // namespace sluice::chat
