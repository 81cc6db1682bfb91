// The JSON Lines format that --record writes and --replay reads.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/worker_pool.h"
#include "sluice/event.h"

namespace sluice::llm {

// The HTTP request that a GenerateRequest was read from, if any.
struct RecordedRequest {
  std::string route;
  std::string body;                      // JSON on one line, or empty
  mutable bool is_body_written = false;  // only the recorder's thread touches it
};

struct NumberedLine {
  int number = 0;
  std::string_view text;
};

// The lines that are not blank, however they end.
std::vector<NumberedLine> split_lines(std::string_view text);

struct ScriptLine {
  std::string raw;
  std::string match;
  bool cut_by_length = false;
};

// Throws std::runtime_error, naming the line.
std::vector<ScriptLine> read_script(std::string_view text);

class Recorder {
 public:
  // Throws std::runtime_error if the file cannot be opened.
  explicit Recorder(const std::filesystem::path& file);
  ~Recorder();

  // Writes a line on the recorder's own thread, and then calls `written` there, also after a failure.
  void append(std::shared_ptr<const RecordedRequest> request, std::string raw, FinishReason reason,
              std::function<void()> written);

 private:
  void write(std::string line);

  int descriptor_;
  bool mid_line_ = false;  // an earlier write was cut short
  WorkerPool thread_{1};
};

}  // namespace sluice::llm
