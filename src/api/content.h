// The roles and content of messages, in any of the APIs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "api/field.h"
#include "sluice/conversation.h"

namespace sluice::api {

// Takes the names that other model families use, such as `ipython`. An unknown one is a user's.
Role read_role(const Field& field);

// Reads a string, or content parts joined by newlines. A part that holds no text becomes a placeholder, so
// that a conversation containing one can continue. With `images`, an image is appended to that list instead,
// and its marker to the text.
std::string read_content(const Field& content, std::vector<Image>* images = nullptr);
std::string read_part(const Field& part);
void append_part(std::string& text, const Field& part, std::vector<Image>* images);

void append_line(std::string& text, std::string_view line);

// For an item or a part that has no reader of its own: its members, without its type and ids, and without
// what is encrypted or is media.
json::object readable_members(const Field& object);
// A string as it is, and anything else likewise as JSON.
std::string readable_text(const Field& field);

}  // namespace sluice::api
