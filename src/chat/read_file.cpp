#include "chat/read_file.h"

#include <fstream>
#include <sstream>

namespace sluice::chat {

std::string read_file(const std::filesystem::path& file) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(file, error)) return {};
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw std::runtime_error(file.string() + " cannot be opened; check its permissions");
  std::ostringstream buffer;
  buffer << stream.rdbuf();
  std::string text = std::move(buffer).str();
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") || text.find('\0') != std::string::npos) {
    throw std::runtime_error(file.string() + " is UTF-16 or not text; save it as UTF-8");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace sluice::chat
