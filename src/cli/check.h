// The rows of `sluice check`.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/llm.h"

namespace sluice::cli {

enum class Verdict { kPassed, kFailed, kSkipped };

struct Finding {
  Verdict verdict;
  std::string detail;
};

inline Finding judge(bool passed, std::string detail) {
  return {passed ? Verdict::kPassed : Verdict::kFailed, std::move(detail)};
}

struct Check {
  std::string name;
  std::function<Finding()> run;
};

std::vector<Check> pooling_checks(LLM& llm);
std::vector<Check> speech_checks(LLM& llm);

}  // namespace sluice::cli
