// Standard error, for threads that must never wait for whoever reads it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sluice {

// Writes at once what standard error has room for, and queues the rest. Past 1 MiB of backlog the line is
// dropped, and a later line says how many were. Any thread may call it.
void write_error_line(std::string_view line);

// Since the process started.
uint64_t dropped_error_lines();
// `format` makes the whole line that says how many were dropped.
void set_notice_format(std::string (*format)(std::string_view notice));

}  // namespace sluice
