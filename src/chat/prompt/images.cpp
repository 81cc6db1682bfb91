#include "chat/prompt/images.h"

#include <map>

namespace sluice::chat {

std::vector<int> insert_image_placeholders(std::span<const Image> images, std::string_view placeholder,
                                           std::string& text, std::vector<size_t>& offsets) {
  std::map<size_t, int> found;
  for (int index = 0; index < std::ssize(images); ++index) {
    const std::string& marker = images[index].marker;
    for (size_t at = text.find(marker); at != std::string::npos; at = text.find(marker, at + marker.size()))
      found[at] = index;
  }
  std::vector<int> order;
  for (auto entry = found.rbegin(); entry != found.rend(); ++entry) {
    const auto [at, index] = *entry;
    const size_t length = images[index].marker.size();
    text.replace(at, length, placeholder);
    for (size_t& offset : offsets) {
      if (offset > at) offset = offset < at + length ? at : offset - length + placeholder.size();
    }
    order.insert(order.begin(), index);
  }
  return order;
}

}  // namespace sluice::chat
