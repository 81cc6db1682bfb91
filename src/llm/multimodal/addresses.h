// Which network addresses a client's URL may make the server connect to.
#pragma once

#include <span>
#include <string>

namespace sluice::llm {

// True for a public address, and for any other that `listed` names, alone or in a range such as 10.0.0.0/8.
// Entries that are neither, such as hosts' names, allow nothing.
bool is_address_allowed(const std::string& address, std::span<const std::string> listed);

}  // namespace sluice::llm
