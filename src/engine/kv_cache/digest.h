// SHA-256, which names prefixes and checks files. A client must not be able to make two prefixes collide.
#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace sluice::engine {

using Digest = std::array<std::byte, 32>;

// Of `head` followed by `body`.
Digest digest(const Digest& head, std::span<const std::byte> body);

template <typename Range>
Digest extend(const Digest& head, const Range& values) {
  return digest(head, std::as_bytes(std::span(values)));
}

}  // namespace sluice::engine
