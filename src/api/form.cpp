#include "api/form.h"

#include <algorithm>
#include <cstring>

#include "api/json.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

constexpr size_t kMaxParts = 256;
constexpr size_t kMaxHeaderBytes = 8192;
constexpr size_t kMaxBoundaryBytes = 200;
constexpr auto kNone = std::string_view::npos;

bool starts_with_word(std::string_view text, std::string_view lower) {
  return std::ranges::equal(text.substr(0, lower.size()), lower,
                            [](unsigned char a, char b) { return std::tolower(a) == b; });
}

// The value in `; KEY=VALUE` or `; KEY="VALUE"`. `key` includes the `=`.
std::string_view parameter(std::string_view header, std::string_view key) {
  bool quoted = false;
  for (size_t at = 0; at < header.size(); ++at) {
    quoted = quoted != (header[at] == '"');
    if (quoted || header[at] != ';') continue;
    std::string_view rest = header.substr(std::min(header.size(), header.find_first_not_of(" \t", at + 1)));
    if (!starts_with_word(rest, key)) continue;
    rest.remove_prefix(key.size());
    return rest.starts_with('"') ? rest.substr(1, rest.find('"', 1) - 1)
                                 : rest.substr(0, rest.find_first_of("; \t"));
  }
  return {};
}

// In linear time, whatever the bytes are.
size_t find(std::string_view text, std::string_view wanted) {
  const void* found = memmem(text.data(), text.size(), wanted.data(), wanted.size());
  return found == nullptr ? kNone : static_cast<const char*>(found) - text.data();
}

[[noreturn]] void refuse(const std::string& fault) { throw RequestError("", "the form " + fault); }

FormPart read_part(std::string_view part) {
  const size_t end = part.substr(0, kMaxHeaderBytes).find("\r\n\r\n");
  if (end == kNone) refuse("has a part whose headers do not end");
  for (size_t at = part.find("\r\n"); at < end; at = part.find("\r\n", at + 2)) {
    const std::string_view line = part.substr(at + 2, part.find("\r\n", at + 2) - at - 2);
    if (starts_with_word(line, "content-disposition:"))
      return {std::string(parameter(line, "name=")), part.substr(end + 4)};
  }
  refuse("has a part with no Content-Disposition");
}

}  // namespace

std::vector<FormPart> parse_form(std::string_view content_type, std::string_view body) {
  const std::string_view boundary = parameter(content_type, "boundary=");
  if (!starts_with_word(content_type, "multipart/form-data") || boundary.empty() ||
      boundary.size() > kMaxBoundaryBytes) {
    throw RequestError(
        "", "Content-Type must be multipart/form-data with a boundary, but is " + excerpt(content_type));
  }
  const std::string border = "\r\n--" + std::string(boundary);
  const size_t first = find(body, std::string_view(border).substr(2));
  if (first == kNone) refuse("does not hold its boundary");
  body.remove_prefix(first + border.size() - 2);

  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    const size_t end = find(body, border);
    if (end == kNone) refuse("is cut off before its last boundary");
    if (parts.size() == kMaxParts) refuse("has more than " + std::to_string(kMaxParts) + " parts");
    parts.push_back(read_part(body.substr(0, end)));
    body.remove_prefix(end + border.size());
  }
  return parts;
}

}  // namespace sluice::api
