// An op's name, for messages.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <typeinfo>

#include "graph/ops.h"

namespace sluice {

// That of its type, so a new op needs no entry anywhere.
inline std::string op_name(const Op& op) {
  const char* mangled = std::visit([](const auto& known) { return typeid(known).name(); }, op);
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::string name = plain ? plain.get() : mangled;
  return name.substr(name.rfind(':') + 1);
}

}  // namespace sluice
