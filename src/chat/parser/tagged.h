// Reads arguments that are written as raw text between tags. The tool's schema gives each value its type.
#pragma once

#include <string>
#include <string_view>

#include "chat/dialects/dialect.h"
#include "chat/parser/input.h"
#include "chat/parser/offered_tools.h"

namespace sluice::chat {

class TaggedArgumentParser {
 public:
  TaggedArgumentParser(Input& input, const ToolCallFormat& format, OfferedTools& tools, std::string_view tool)
      : input_(input), format_(format), tags_(format.tags), tools_(tools), tool_(tool) {}

  // Writes a JSON object without its last brace.
  Task arguments(std::string& json);

 private:
  Task pair(std::string& json);
  Task value(const TypeNames& types, std::string& json);
  Task take_value_end(bool line_start, bool on_own_lines);

  Input& input_;
  const ToolCallFormat& format_;
  const Tags& tags_;
  OfferedTools& tools_;
  std::string_view tool_;
};

}  // namespace sluice::chat
