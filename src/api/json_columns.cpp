#include "api/json_columns.h"

#include <utility>

namespace sluice::api {

void Pieces::add(std::string text) {
  constexpr size_t kPieceBytes = 64 << 10;
  if (pieces_.back().size() + text.size() <= kPieceBytes) {
    pieces_.back() += text;
    return;
  }
  pieces_.back().shrink_to_fit();
  pieces_.push_back(std::move(text));
}

size_t JsonColumns::append(const json::object& part) {
  const bool is_first = columns_.empty();
  columns_.resize(part.size());
  size_t bytes = 0;
  for (auto column = columns_.begin(); const auto& member : part) {
    if (is_first) *column = {std::string(member.key()), member.value().is_array()};
    if (column->is_array) {
      for (const json::value& item : member.value().as_array()) {
        std::string text = std::exchange(column->has_items, true) ? "," : "";
        append_json(text, item);
        bytes += text.size();
        column->text.add(std::move(text));
      }
    } else if (is_first) {
      column->text.add(to_json(member.value()));
    }
    ++column;
  }
  return bytes;
}

void JsonColumns::move_to(Pieces& out) {
  for (char before = '{'; Column & column : columns_) {
    std::string opening(1, std::exchange(before, ','));
    append_quoted(opening, column.key);
    out.add(opening + (column.is_array ? ":[" : ":"));
    for (std::string& piece : column.text.take()) out.add(std::move(piece));
    if (column.is_array) out.add("]");
  }
  out.add("}");
  columns_.clear();
}

}  // namespace sluice::api
