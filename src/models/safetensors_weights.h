// Weights as transformers and the quantization libraries save them.
#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "models/formats/formats.h"
#include "models/weights.h"

namespace sluice::models {

// The text model, wherever the checkpoint nests it.
std::unique_ptr<Weights> safetensors_text_weights(const checkpoint::Tensors& tensors,
                                                  Quantization quantization, const Renames& renames);

// For a part of the checkpoint other than the text model, whose names begin with `prefix`.
std::unique_ptr<Weights> safetensors_weights(checkpoint::Tensors tensors, Quantization quantization,
                                             std::string prefix);

}  // namespace sluice::models
