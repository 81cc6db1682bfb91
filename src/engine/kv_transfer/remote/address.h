// Network addresses in the KV transfer's settings.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sluice::engine {

struct Address {
  std::string host;  // a name, an IP address without brackets, or a subnet such as 10.0.0.0/8
  int port = 0;

  std::string text() const;
};

// HOST, HOST:PORT or [IPV6]:PORT. Nothing if it is malformed.
std::optional<Address> parse_address(std::string_view text, int default_port);

// Whether `named` is `listed`, or an IP address within its subnet. Names are compared, not resolved.
bool covers(const Address& listed, const Address& named);

}  // namespace sluice::engine
