// What the fuzz targets share.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string_view>

#include "support/temporary_folder.h"

namespace sluice::fuzz {

inline std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline void require(bool holds, const char* invariant) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", invariant);
  std::abort();
}

inline std::filesystem::path write_file(std::string_view name, std::string_view contents) {
  static const TemporaryFolder folder;
  std::filesystem::path file = folder.path() / name;
  std::filesystem::remove(file);  // the file system would flush a file that is truncated in place
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

// The sanitizer does not see a read past a mapped file, so the targets compare extents themselves.
inline void require_inside(const std::filesystem::path& file, long double bytes) {
  require(bytes <= std::filesystem::file_size(file), "a tensor lies inside its file");
}

}  // namespace sluice::fuzz
