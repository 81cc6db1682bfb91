// Checkpoints with random weights and a token for each byte, small enough to write in a test.
#pragma once

#include <filesystem>
#include <string>

#include "sluice/engine_args.h"
#include "support/temporary_folder.h"

namespace sluice {

inline constexpr int kTinyVocabulary = 262;
inline constexpr int kTinyWidth = 32;
inline constexpr int kTinyContext = 1024;

// Each fills `folder`, and gives settings that load it on the CPU with a small cache.

// It has a ChatML template. `seed` decides the weights.
EngineArgs write_tiny_llama(const std::filesystem::path& folder, int seed = 1);
// English only, with windows of one second.
EngineArgs write_tiny_whisper(const std::filesystem::path& folder);
// `raw` is a JSON string: what the model will seem to have written, with Qwen's markers.
EngineArgs write_scripted_model(const std::filesystem::path& folder, const std::string& raw);

// For write_tiny_llama's model.
void write_tiny_lora(const std::filesystem::path& folder);

// A WAV file of noise.
std::string noise_wav(double seconds);

}  // namespace sluice
