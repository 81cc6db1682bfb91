// Standard error, for threads that must never wait for whoever reads it.
#pragma once

#include <string_view>

namespace sluice {

// Writes at once what standard error has room for, and queues the rest. Past 1 MiB of backlog the line is
// dropped, and a later line says how many were. Any thread may call it.
void write_error_line(std::string_view line);

}  // namespace sluice
