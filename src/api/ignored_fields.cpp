#include "api/ignored_fields.h"

#include <fmt/core.h>

#include <mutex>

#include "base/log.h"

namespace sluice::api {
namespace {

// So that made-up names can fill neither the memory nor the log, and one request cannot use up all the room.
constexpr size_t kMaxLogged = 4096;
constexpr size_t kMaxForOneRequest = 64;

// These say what an item is, and hold nothing for the model.
bool is_label(std::string_view key) { return key == "type" || key == "id" || key == "status"; }

void find_unread(const json::value& value, const std::string& path, const FieldReads& reads,
                 std::set<std::string>& unread) {
  if (const json::array* items = value.if_array()) {
    for (const json::value& item : *items) {
      if (item.is_structured()) find_unread(item, path + "[]", reads, unread);
    }
  }
  if (!reads.opened.contains(&value) || reads.whole.contains(&value)) return;
  for (const auto& [key, member] : value.get_object()) {
    const bool is_read = reads.members.contains(&member);
    if (member.is_null() || (is_read && !member.is_structured())) continue;
    const std::string name = fmt::format("{}{}{}", path, path.empty() ? "" : ".", key);
    if (is_read) {
      find_unread(member, name, reads, unread);
    } else if ((path.empty() || !is_label(key)) && unread.size() < kMaxForOneRequest) {
      unread.insert("the field " + excerpt(name));
    }
  }
}

}  // namespace

void log_ignored_fields(std::string_view route, const json::value& body, const FieldReads& reads) {
  std::set<std::string> ignored;
  for (const std::string& description : reads.left_out) {
    if (ignored.size() < kMaxForOneRequest / 2) ignored.insert(description);
  }
  find_unread(body, "", reads, ignored);
  static std::mutex mutex;
  static std::set<std::string> logged;
  for (const std::string& description : ignored) {
    const std::string line = fmt::format("{} ignores {}", route, description);
    const std::lock_guard lock(mutex);
    if (logged.size() < kMaxLogged && logged.insert(line).second) log::warning(line);
  }
}

}  // namespace sluice::api
