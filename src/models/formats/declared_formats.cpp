#include "models/formats/declared_formats.h"

#include <algorithm>
#include <array>
#include <regex>
#include <utility>

namespace sluice::models {
namespace {

using Codes = Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

constexpr Encoding kNvfp4{
    .codes = Codes::kFp4, .sub_block_scales = SubBlockScales::kE4M3, .sub_block_size = 16};
constexpr Encoding kMxfp4{
    .codes = Codes::kFp4, .sub_block_scales = SubBlockScales::kE8M0, .sub_block_size = 32};

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

int group_size_of(const Config& settings, int fallback) {
  for (const char* key : {"weight_block_size", "block_structure", "group_size"}) {
    if (settings.has_list(key) && !settings.numbers(key).empty())
      return static_cast<int>(settings.numbers(key).back());
  }
  return settings.has("group_size") ? std::max(0, settings.integer("group_size", -1, Config::kMaxSize))
                                    : fallback;
}

Encoding integer_encoding(int bits, int group_size, bool symmetric, bool f16_scales) {
  return {.codes = bits == 4 ? Codes::kUint4 : Codes::kUint8,
          .zero = bits == 4 ? 8 : 128,
          .group_size = group_size,
          .f16_scales = f16_scales && symmetric,
          .offsets = !symmetric};
}

Encoding fp8_encoding(int group_size) { return {.codes = Codes::kE4M3, .group_size = group_size}; }

// GPTQ's, AWQ's or AutoRound's. `own` overrides `settings`.
std::optional<Encoding> packed_encoding(Config settings, const Config& own) {
  settings.override_with(own);
  const int bits = settings.size("bits", 4);
  const std::string type = settings.word("data_type", "int");
  if (bits >= 16) return std::nullopt;
  if (contains(type, "fp"))
    return bits == 8 ? fp8_encoding(group_size_of(settings, 0)) : contains(type, "nv") ? kNvfp4 : kMxfp4;
  const bool is_awq =
      settings.word("quant_method") == "awq" || contains(settings.word("packing_format"), "awq");
  return integer_encoding(bits, group_size_of(settings, 128),
                          !is_awq && settings.flag("sym", settings.word("quant_method") != "gptq"), true);
}

std::optional<Encoding> modelopt_encoding(const std::string& algorithm) {
  if (contains(algorithm, "fp4")) return contains(algorithm, "mx") ? kMxfp4 : kNvfp4;
  if (!contains(algorithm, "fp8")) return std::nullopt;
  return fp8_encoding(contains(algorithm, "mx") ? 32 : contains(algorithm, "pb") ? 128 : 0);
}

std::optional<Encoding> compressed_tensors_encoding(const Config& weights, DType dtype) {
  if (weights.keys().empty()) return std::nullopt;
  const int bits = weights.size("num_bits", 8);
  const int group_size = group_size_of(weights, 0);
  if (weights.word("type", "int") == "int")
    return integer_encoding(bits, group_size, weights.flag("symmetric", true), dtype == DType::kF16);
  return bits == 8 ? fp8_encoding(group_size) : group_size == 32 ? kMxfp4 : kNvfp4;
}

DType dtype_of(const Config& root) {
  for (const Config& config : {root.child("text_config"), root}) {
    const std::string name = config.word("dtype", config.word("torch_dtype"));
    if (!name.empty())
      return name == "float32" ? DType::kF32 : name == "float16" ? DType::kF16 : DType::kBF16;
  }
  return DType::kBF16;
}

// Quantizers leave these alone without saying so: routers, and the tables and heads outside the layers.
bool is_usually_quantized(const std::string& module) {
  const bool is_router =
      module.ends_with(".gate") || module.ends_with("_expert_gate") || contains(module, ".router");
  return !is_router && (contains(module, "layer") || module.starts_with("h.")) && !contains(module, "embed");
}

}  // namespace

DeclaredFormats::DeclaredFormats(const Config& root, const Config& settings, Renames renames)
    : method_(settings.word("quant_method", settings.has("quant_algo") ? "modelopt" : "")),
      dtype_(dtype_of(root)),
      renames_(std::move(renames)) {
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"}) {
    if (!settings.has_list(key)) continue;
    for (const std::string& pattern : settings.texts(key)) add_rule(pattern, std::nullopt);
  }
  add_module_rules(settings);
  if (method_ == "fp8" || method_ == "fbgemm_fp8") {
    usual_ = fp8_encoding(group_size_of(settings, 0));
  } else if (method_.starts_with("modelopt")) {
    usual_ = modelopt_encoding(settings.word("quant_algo", "fp8"));
  } else if (method_ == "gptq" || method_ == "awq" || contains(method_, "round")) {
    usual_ = packed_encoding(settings, settings);
  }
  if (method_ == "mxfp4" || root.word("expert_dtype") == "fp4")
    experts_ = settings.word("moe_quant_algo") == "nvfp4" ? kNvfp4 : kMxfp4;
}

void DeclaredFormats::add_module_rules(const Config& settings) {
  const Config dynamic = settings.child("dynamic");
  for (const std::string& key : dynamic.keys()) {
    const bool has_sign = key.starts_with("-:") || key.starts_with("+:");
    if (key.starts_with("-:") || !dynamic.child(key).keys().empty()) {
      add_regex_rule(key.substr(has_sign ? 2 : 0),
                     key.starts_with("-:") ? std::nullopt : packed_encoding(settings, dynamic.child(key)));
    }
  }
  const Config extra = settings.child("extra_config");
  for (const std::string& key : extra.keys()) {
    add_rule(contains(key, ".*") || contains(key, "\\") ? "re:" + key : key,
             packed_encoding(settings, extra.child(key)));
  }
  const Config layers = settings.child("quantized_layers");
  for (const std::string& key : layers.keys())
    add_rule(key, modelopt_encoding(layers.child(key).word("quant_algo")));
  if (method_ != "compressed-tensors") return;
  const Config groups = settings.child("config_groups");
  for (const std::string& name : groups.keys()) {
    const Config group = groups.child(name);
    const std::optional<Encoding> encoding = compressed_tensors_encoding(group.child("weights"), dtype_);
    if (!group.has("targets")) usual_ = encoding;
    for (const std::string& target : group.texts("targets")) {
      if (target == "Linear") {
        usual_ = encoding;
      } else {
        add_rule(target, encoding);
      }
    }
  }
}

// A name matches any run of whole parts of a module's name, and may be a glob.
void DeclaredFormats::add_rule(std::string pattern, const std::optional<Encoding>& encoding) {
  if (pattern.starts_with("re:")) return add_regex_rule(pattern.substr(3), encoding);
  pattern = renamed(pattern + '.', renames_);
  for (const std::string_view prefix : {"language_model.", "model.", "language_model."}) {
    if (pattern.starts_with(prefix)) pattern.erase(0, prefix.size());
  }
  if (contains(pattern, "*")) {
    rules_.push_back({[glob = "*." + pattern + "*"](const std::string& name) {
                        return matches_glob(glob.c_str(), name + '.');
                      },
                      encoding});
  } else {
    rules_.push_back(
        {[part = '.' + pattern](const std::string& name) { return contains(name + '.', part); }, encoding});
  }
}

void DeclaredFormats::add_regex_rule(const std::string& pattern, const std::optional<Encoding>& encoding) {
  try {
    const auto matches = [expression = std::regex(pattern)](const std::string& name) {
      const std::string inner = name.substr(name.find('.') + 1);
      return std::ranges::any_of(
          std::array{name, inner, "model.language_model." + inner, "language_model." + name},
          [&](const std::string& spelling) {
            return std::regex_search(spelling, expression, std::regex_constants::match_continuous);
          });
    };
    rules_.push_back({matches, encoding});
  } catch (const std::regex_error&) {
    throw std::runtime_error(
        "quantization_config has a pattern that only Python can read, so the weights' formats are "
        "not known without them; give the folder or the hub id that has the weights");
  }
}

Encoding DeclaredFormats::encoding(const std::string& module, int columns) const {
  // Quantizers see the experts one by one.
  std::string name = "model." + module;
  const size_t experts = name.find(".experts.");
  if (experts != std::string::npos) name.insert(experts + std::string_view(".experts").size(), ".0");
  const auto rule =
      std::ranges::find_if(rules_, [&](const Rule& candidate) { return candidate.matches(name); });
  std::optional<Encoding> chosen = rule != rules_.end()                       ? rule->encoding
                                   : experts_ && experts != std::string::npos ? experts_
                                   : is_usually_quantized(module)             ? usual_
                                                                              : std::nullopt;
  if (!chosen || columns % 16 != 0)
    return {.codes = dtype_ == DType::kF32   ? Codes::kF32
                     : dtype_ == DType::kF16 ? Codes::kF16
                                             : Codes::kBF16};
  if (chosen->group_size == 0) chosen->group_size = columns;
  return *chosen;
}

}  // namespace sluice::models
