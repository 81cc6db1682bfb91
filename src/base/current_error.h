// The message of the exception that is being handled.
#pragma once

#include <exception>
#include <string>

namespace sluice {

// Call it inside `catch (...)`. A library may throw something that is no std::exception.
inline std::string current_error() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception was thrown";
  }
}

}  // namespace sluice
