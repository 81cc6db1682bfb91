// The safetensors format: a length, a JSON table of tensors, and their bytes.
#pragma once

#include <filesystem>

#include "checkpoint/checkpoint.h"

namespace sluice::checkpoint {

// As the format demands, the tensors must fill the file without gaps or overlaps.
Tensors open_safetensors(const std::filesystem::path& file);

// The length of the file's header, from `start`, its first bytes. 0 if they cannot begin one.
uint64_t safetensors_header_bytes(std::string_view start);

}  // namespace sluice::checkpoint
