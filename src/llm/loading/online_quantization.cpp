#include "llm/loading/online_quantization.h"

#include <fmt/core.h>

#include <map>
#include <string_view>

#include "base/log.h"
#include "models/model.h"

namespace sluice::llm {

EngineArgs with_nearest_quantization(EngineArgs args, const std::filesystem::path& location) {
  static const std::map<std::string_view, std::string_view> kNearest = {
      {"fp8", "int8"},
      {"fp8_per_tensor", "int8"},
      {"fp8_per_block", "int8"},
      {"fp8_per_channel", "int8"},
      {"mxfp8", "int8"},
      {"experts_int8", "int8"},
      {"int8_per_channel_weight_only", "int8"},
      {"nvfp4_per_token", "int4"},
      {"nvfp4_weight_only", "int4"}};
  const auto nearest = kNearest.find(args.model.quantization);
  if (nearest == kNearest.end() || !models::quantization_of(location, {args.model.hf_overrides}).empty())
    return args;
  log::info(
      fmt::format("--quantization {} runs as {}, which has as many bits, and a scale for every 32 weights",
                  nearest->first, nearest->second));
  args.model.quantization = nearest->second;
  return args;
}

}  // namespace sluice::llm
