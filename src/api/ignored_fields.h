// Finds the fields of a request that nothing has read, so that none is dropped in silence.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <unordered_set>

#include "api/json.h"

namespace sluice::api {

// What the Fields of one body have been asked for.
struct FieldReads {
  std::unordered_set<const json::value*> members;
  std::unordered_set<const json::value*> opened;  // objects that were asked for a member
  std::unordered_set<const json::value*> whole;   // objects that count as read all the same
  std::set<std::string> left_out;                 // described in words
};

// Logs each field the first time that a route ignores it in this process. Any thread may call it.
void log_ignored_fields(std::string_view route, const json::value& body, const FieldReads& reads);

}  // namespace sluice::api
