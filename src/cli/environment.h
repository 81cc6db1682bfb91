// Facts about this program and machine, for bug reports.
#pragma once

#include <string>

namespace sluice::cli {

// One line.
std::string machine_summary();

}  // namespace sluice::cli
