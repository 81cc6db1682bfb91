#include "text/template.h"

#include <ctime>

#include "text/bridge_call.h"
#include "text/gemma4_loops.h"

namespace sluice::text {
namespace {

size_t format_time(const char* format, char* buffer, size_t size) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return std::strftime(buffer, size, format, &local);
}

// Jinja2 normalises CR LF and CR to LF.
std::string with_line_feeds(std::string_view source) {
  std::string out;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") out += source[i] == '\r' ? '\n' : source[i];
  }
  return out;
}

// {% generation %} marks text for training and renders its body as it is.
std::string without_generation_tags(std::string source) {
  constexpr std::string_view kPadding = "-+ \t\n";
  for (size_t tag = source.find("{%"); tag != std::string::npos; tag = source.find("{%", tag + 2)) {
    const size_t start = source.find_first_not_of(kPadding, tag + 2);
    if (start == std::string::npos) break;
    const size_t size = source.find_first_of("-+ \t\n%", start) - start;
    const std::string word = source.substr(start, size);
    if (word == "generation") source.replace(start, size, "if true");
    if (word == "endgeneration") source.replace(start, size, "endif");
  }
  return source;
}

}  // namespace

Template::Template(std::string_view source, uint64_t max_steps) : max_steps_(max_steps) {
  const std::string prepared = add_gemma4_loop_breaks(without_generation_tags(with_line_feeds(source)));
  BridgeCall call;
  handle_.reset(
      call.check(sluice_template_new(bridge_bytes(prepared), max_steps, format_time, call.output())),
      sluice_template_free);
}

std::string Template::render(std::string_view context) const {
  try {
    BridgeCall call;
    return call.text(sluice_template_render(handle_.get(), bridge_bytes(context), call.output()));
  } catch (const std::runtime_error& error) {
    std::string_view cause = error.what();
    if (cause.starts_with("invalid operation: it writes more than the limit")) {
      cause.remove_prefix(cause.find("it writes"));
      throw TemplateTooCostly(std::string(cause.substr(0, cause.find(" ("))));
    }
    if (!cause.starts_with("engine ran out of fuel")) throw;
    throw TemplateTooCostly("it takes more than the limit of " + std::to_string(max_steps_) + " steps");
  }
}

std::string format_now(const char* format) {
  char buffer[256];
  return {buffer, format_time(format, buffer, sizeof(buffer))};
}

}  // namespace sluice::text
