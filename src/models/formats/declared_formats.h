// The format of each module by the quantization_config alone, for when there are no tensors to tell.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "models/config.h"
#include "models/weights.h"

namespace sluice::models {

class DeclaredFormats {
 public:
  // `root` is config.json, and `settings` are what read_quantization has accepted.
  DeclaredFormats(const Config& root, const Config& settings, Renames renames);

  const std::string& method() const { return method_; }
  DType dtype() const { return dtype_; }  // of whatever is not quantized
  // `module` is named as in Weights.
  Encoding encoding(const std::string& module, int columns) const;

 private:
  // The first rule that matches a module gives its encoding. A group size of 0 stands for the whole row.
  struct Rule {
    std::function<bool(const std::string& name)> matches;
    std::optional<Encoding> encoding;  // nothing if it is not quantized
  };

  void add_rule(std::string pattern, const std::optional<Encoding>& encoding);
  void add_regex_rule(const std::string& pattern, const std::optional<Encoding>& encoding);
  void add_module_rules(const Config& settings);

  std::string method_;
  DType dtype_;
  Renames renames_;
  std::vector<Rule> rules_;
  std::optional<Encoding> usual_;  // of the other projections inside layers
  std::optional<Encoding> experts_;
};

}  // namespace sluice::models
