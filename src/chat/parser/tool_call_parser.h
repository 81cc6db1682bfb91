// The tool parser: parses the tool calls that begin at a call format's first marker.
#pragma once

#include <string>

#include "chat/parser/state.h"

namespace sluice::chat {

class ToolCallParser {
 public:
  // `confidence` is the format's own, or a weaker one where the context makes a call less likely.
  ToolCallParser(ParserState& state, const ToolCallFormat& format, Confidence confidence)
      : state_(state), input_(state.input), output_(state.output), format_(format), confidence_(confidence) {}

  // Returns false, without consuming input, if this turns out to be plain text.
  Task section();

 private:
  Task call();
  Task named_call();
  Task json_object_call();
  Task json_arguments();
  Task name();
  Task sees_python_arguments();
  Task close_call();
  Task skip_broken_call(bool to_the_end);

  bool name_is_plausible() const;
  void begin_arguments(size_t offset);
  void finish_call();

  ParserState& state_;
  Input& input_;
  Output& output_;
  const ToolCallFormat& format_;
  Confidence confidence_;
  std::string name_;
  std::string written_id_;
  bool reached_arguments_ = false;
};

}  // namespace sluice::chat
