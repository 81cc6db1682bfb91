// The safetensors format: a length, a JSON table of tensors, and their bytes.
#pragma once

#include <filesystem>

#include "checkpoint/checkpoint.h"

namespace sluice::checkpoint {

// As the format demands, the tensors must fill the file without gaps or overlaps.
Tensors open_safetensors(const std::filesystem::path& file);

}  // namespace sluice::checkpoint
