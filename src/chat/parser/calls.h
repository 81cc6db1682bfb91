// Reads the calls that begin at a form's first marker, if that is what they are.
#pragma once

#include <string>

#include "chat/parser/reading.h"

namespace sluice::chat {

class CallReader {
 public:
  // `trust` is the form's own, or less where the surroundings leave doubt.
  CallReader(Reading& reading, const CallForm& form, Trust trust)
      : reading_(reading), input_(reading.input), output_(reading.output), form_(form), trust_(trust) {}

  // False, without moving, if this is text after all.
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

  bool name_is_believable() const;
  void begin_arguments(size_t offset);
  void finish_call();

  Reading& reading_;
  Input& input_;
  Output& output_;
  const CallForm& form_;
  Trust trust_;
  std::string name_;
  std::string written_id_;
  bool reached_arguments_ = false;
};

}  // namespace sluice::chat
