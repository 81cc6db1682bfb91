#include "llm/replay/recording.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <cstring>
#include <utility>

#include "base/log.h"
#include "text/utf8.h"

namespace sluice::llm {
namespace {

namespace json = boost::json;

constexpr int kVersion = 1;

std::string text_member(const json::object& line, std::string_view key) {
  const json::value* value = line.if_contains(key);
  if (value == nullptr || value->is_null()) return {};
  if (!value->is_string()) throw std::runtime_error(fmt::format("has a \"{}\" that is not a string", key));
  return std::string(value->get_string());
}

ScriptLine read_line(std::string_view text) {
  json::parse_options options;
  options.max_depth = 256;
  json::error_code error;
  const json::value value = json::parse(text, error, {}, options);
  if (error || !value.is_object()) throw std::runtime_error("is not a JSON object");
  const json::object& line = value.get_object();
  if (const json::value* version = line.if_contains("version"); version != nullptr && *version != kVersion) {
    throw std::runtime_error(
        fmt::format("has version {}, and this sluice reads {}", json::serialize(*version), kVersion));
  }
  if (!line.contains("raw")) throw std::runtime_error("has no \"raw\"");
  return {text_member(line, "raw"), text_member(line, "match"), text_member(line, "finish") == "length"};
}

const char* finish_name(FinishReason reason) {
  if (reason == FinishReason::kLength) return "length";
  if (reason == FinishReason::kCancelled) return "abort";
  return reason == FinishReason::kFailed ? "error" : "stop";
}

}  // namespace

std::vector<NumberedLine> split_lines(std::string_view text) {
  std::vector<NumberedLine> lines;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
    if (line.find_first_not_of(" \t") != std::string_view::npos) lines.push_back({number, line});
  }
  return lines;
}

std::vector<ScriptLine> read_script(std::string_view text) {
  std::vector<ScriptLine> lines;
  for (const NumberedLine& line : split_lines(text)) {
    try {
      lines.push_back(read_line(line.text));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(fmt::format("line {} of the replay script {}", line.number, error.what()));
    }
  }
  if (lines.empty())
    throw std::runtime_error(R"(the replay script is empty; add a line such as {"raw": "Hello"})");
  return lines;
}

// The file holds users' conversations, so only its owner may read it.
Recorder::Recorder(const std::filesystem::path& file)
    : descriptor_(::open(file.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0600)) {
  if (descriptor_ < 0) {
    throw std::runtime_error(fmt::format("--record cannot open {}: {}", file.string(), std::strerror(errno)));
  }
  char last = '\n';
  mid_line_ = ::pread(descriptor_, &last, 1, ::lseek(descriptor_, 0, SEEK_END) - 1) == 1 && last != '\n';
}

Recorder::~Recorder() {
  thread_.stop();
  ::close(descriptor_);
}

void Recorder::append(std::shared_ptr<const RecordedRequest> request, std::string raw, FinishReason reason,
                      std::function<void()> written) {
  thread_.post(
      [this, request = std::move(request), raw = std::move(raw), reason, written = std::move(written)] {
        // Once for all of a request's choices, of which there may be a thousand.
        const bool has_body = !request->body.empty() && !std::exchange(request->is_body_written, true);
        write(fmt::format(R"({{"version":{},"raw":{},"finish":"{}","path":{},"body":{}}})", kVersion,
                          json::serialize(json::string(text::to_valid_utf8(raw))), finish_name(reason),
                          json::serialize(json::string(request->route)),
                          has_body ? std::string_view(request->body) : "null"));
        written();
      });
}

void Recorder::write(std::string line) {
  if (mid_line_) line.insert(0, "\n");
  line += '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = ::write(descriptor_, rest.data(), rest.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) {
      log::warning(fmt::format("a request was not recorded: {}", std::strerror(errno)));
      return;
    }
    rest.remove_prefix(count);
    mid_line_ = !rest.empty();
  }
}

}  // namespace sluice::llm
