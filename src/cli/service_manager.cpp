#include "cli/service_manager.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string>

#include "base/log.h"

namespace sluice::cli {

void notify_service_manager(std::string_view state) {
  const char* variable = std::getenv("NOTIFY_SOCKET");
  if (variable == nullptr || *variable == '\0') return;
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = std::string_view(variable).copy(address.sun_path, sizeof address.sun_path);
  if (*variable == '@') address.sun_path[0] = '\0';  // an abstract socket
  const int socket = ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (::sendto(socket, state.data(), state.size(), MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
               offsetof(sockaddr_un, sun_path) + length) < 0)
    log::warning(fmt::format("systemd was not notified at {}: {}", variable, std::strerror(errno)));
  ::close(socket);
}

std::optional<double> watchdog_seconds() {
  const char* microseconds = std::getenv("WATCHDOG_USEC");
  const char* process = std::getenv("WATCHDOG_PID");
  if (microseconds == nullptr || (process != nullptr && process != std::to_string(::getpid())))
    return std::nullopt;
  const double seconds = std::strtod(microseconds, nullptr) / 1e6;
  return seconds > 0 ? std::optional(seconds) : std::nullopt;
}

}  // namespace sluice::cli
