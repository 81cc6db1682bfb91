// A JSON object of long arrays, built up as text, which takes a fraction of the memory of a json::value.
#pragma once

#include <string>
#include <vector>

#include "api/json.h"

namespace sluice::api {

// Text that is kept in pieces, so that the long ones are never copied.
class Pieces {
 public:
  void add(std::string text);
  std::vector<std::string> take() { return std::move(pieces_); }

 private:
  std::vector<std::string> pieces_{1};
};

class JsonColumns {
 public:
  bool empty() const { return columns_.empty(); }
  // Every `part` has the same members. Its arrays are appended to those before, and its other values count
  // only the first time. Returns the bytes that were added.
  size_t append(const json::object& part);
  void move_to(Pieces& out);

 private:
  struct Column {
    std::string key;
    bool is_array = false;
    bool has_items = false;
    Pieces text;
  };
  std::vector<Column> columns_;
};

}  // namespace sluice::api
