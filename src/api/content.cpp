#include "api/content.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/beast/core/detail/base64.hpp>

#include "api/writer.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

// Members that only their provider can read, that hold media, or that only identify an item.
constexpr std::array<std::string_view, 15> kOpaqueKeys = {
    "cache_control", "call_id",     "caller",
    "container_id",  "fingerprint", "id",
    "audio_url",     "image_url",   "signature",
    "status",        "citations",   "created_by",
    "thumbnail_url", "tool_use_id", "prompt_cache_breakpoint"};

bool is_opaque(const json::object& object, std::string_view key, const json::value& member, bool is_top) {
  if (member.is_null() || key.starts_with("encrypted_")) return true;
  if (member.is_string() && member.get_string().starts_with("data:")) return true;
  const json::value* type = object.if_contains("type");
  if (key == "data" && type != nullptr && *type == "base64") return true;
  return is_top && (key == "type" || std::ranges::count(kOpaqueKeys, key) > 0);
}

json::value pruned(const json::value& value, bool is_top) {
  if (const json::array* items = value.if_array()) {
    json::array kept;
    for (const json::value& item : *items) kept.push_back(pruned(item, false));
    return kept;
  }
  if (!value.is_object()) return value;
  json::object kept;
  for (const auto& [key, member] : value.get_object()) {
    if (!is_opaque(value.get_object(), key, member, is_top)) kept[key] = pruned(member, false);
  }
  return kept;
}

std::string placeholder(std::string_view kind) {
  return fmt::format("[{} omitted: this model reads text only]", kind);
}

// The contents of a file in base64, perhaps as a data URL, or else a placeholder if it is not text in UTF-8.
std::string file_text(std::string_view data) {
  namespace codec = boost::beast::detail::base64;
  if (data.starts_with("data:")) data.remove_prefix(data.find(',') + 1);
  std::string encoded(data);
  std::erase_if(encoded, [](char sign) { return sign == '\r' || sign == '\n' || sign == '='; });
  std::string bytes(encoded.size(), '\0');
  const auto [written, read] = codec::decode(bytes.data(), encoded.data(), encoded.size());
  bytes.resize(written);
  const bool is_text = read == encoded.size() && !bytes.empty() && !bytes.starts_with("%PDF") &&
                       bytes.find('\0') == std::string::npos && is_utf8(bytes);
  return !is_text ? placeholder("attachment") : bytes.starts_with("\xEF\xBB\xBF") ? bytes.substr(3) : bytes;
}

std::string read_file(const Field& file) {
  std::string text(file["filename"].or_else(file["file_url"]).text());
  append_line(text, file_text(file["file_data"].text()));
  return text;
}

std::string read_document(const Field& part) {
  const Field source = part["source"];
  const std::string_view type = source["type"].text();
  std::string text(part["title"].text());
  append_line(text, part["context"].text());
  append_line(text, source["url"].text());
  append_line(text, type == "text" || type == "content"
                        ? read_content(source["data"].or_else(source["content"]))
                        : file_text(source["data"].text()));
  return text;
}

std::string read_search_result(const Field& part) {
  std::string text(part["title"].text());
  append_line(text, part["source"].text());
  append_line(text, read_content(part["content"]));
  return text;
}

// In the form of any of the three APIs.
std::optional<Image> read_image(const Field& part) {
  const std::string_view type = part.is_object() ? part["type"].text() : "";
  if (type != "image_url" && type != "input_image" && type != "image" && type != "computer_screenshot")
    return std::nullopt;
  const Field holder = part["source"].or_else(part["image_url"]);
  const Field data = holder.is_object() ? holder["data"].or_else(holder["url"]) : holder;
  if (!data && (part["file_id"] || (holder.is_object() && holder["file_id"]))) return std::nullopt;
  const std::string uuid(part["uuid"].text());
  if (!data && uuid.empty()) part.refuse("an image with its data or its URL");
  const bool is_bare = holder.is_object() && holder["data"];
  return Image{"image" + random_id(), (is_bare ? "data:;base64," : "") + std::string(data.text()),
               data ? data.path() : part.path(), uuid};
}

}  // namespace

Role read_role(const Field& field) {
  const std::string_view role = field.required().text();
  const auto is_any = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(names, [&](std::string_view name) {
      return std::ranges::equal(role, name,
                                [](char given, char lower) { return (given | 0x20) == (lower | 0x20); });
    });
  };
  if (role.empty()) field.refuse("a role, such as user");
  if (is_any({"system"})) return Role::kSystem;
  if (is_any({"developer"})) return Role::kDeveloper;
  if (is_any({"assistant", "model", "ai", "gpt", "bot", "chatbot"})) return Role::kAssistant;
  if (is_any({"tool", "function", "ipython", "observation", "environment", "tool_response", "tool_results"}))
    return Role::kTool;
  return Role::kUser;
}

json::object readable_members(const Field& object) {
  object.mark_read();
  return object.is_object() ? std::move(pruned(object.value(), true).get_object()) : json::object();
}

std::string readable_text(const Field& field) {
  if (!field || field.is_string()) return std::string(field.text());
  return to_json(field.is_object() ? readable_members(field) : pruned(field.value(), false));
}

std::string read_part(const Field& part) {
  if (!part || part.is_string()) return std::string(part.text());
  const std::string_view type = part["type"].text();
  if (const Field text = part["text"].or_else(part["refusal"])) return std::string(text.text());
  if (type.ends_with("text")) return {};
  // Only OpenAI's servers encrypt it. Codex puts a sub-agent's task here as it is.
  if (type == "encrypted_content") return std::string(part["encrypted_content"].text());
  if (type == "document") return read_document(part);
  if (type == "search_result") return read_search_result(part);
  if (type == "input_file" || type == "file") return read_file(part["file"].or_else(part));
  for (const std::string_view kind : {"image", "audio", "video", "screenshot"}) {
    if (type.find(kind) == std::string_view::npos) continue;
    part.mark_left_out();
    return placeholder(kind);
  }
  json::object members = readable_members(part);
  return members.empty() ? placeholder("attachment") : to_json(std::move(members));
}

// Templates put nothing between an image and the text beside it.
void append_part(std::string& text, const Field& part, std::vector<Image>* images) {
  if (std::optional<Image> image = images != nullptr ? read_image(part) : std::nullopt) {
    if (images->size() == limits::kImages)
      part.refuse(fmt::format("within the limit of {} images", limits::kImages));
    text += images->emplace_back(std::move(*image)).marker;
  } else if (images != nullptr && !images->empty() && text.ends_with(images->back().marker)) {
    text += read_part(part);
  } else {
    append_line(text, read_part(part));
  }
}

std::string read_content(const Field& content, std::vector<Image>* images) {
  if (!content.is_array()) {
    if (content && !content.is_string()) content.refuse("a string or an array of parts");
    return std::string(content.text());
  }
  std::string text;
  for (const Field& part : content.items(limits::kMessages)) append_part(text, part, images);
  return text;
}

void append_line(std::string& text, std::string_view line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

}  // namespace sluice::api
