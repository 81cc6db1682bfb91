#include "engine/kv_transfer/remote/address.h"

#include <arpa/inet.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>

namespace sluice::engine {
namespace {

struct Subnet {
  int family = 0;
  std::array<uint8_t, 16> bytes{};
  int bits = 0;
};

std::optional<int> parse_number(std::string_view text, int lowest, int highest) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < lowest || number > highest) return std::nullopt;
  return number;
}

// A lone IP address is a subnet of one.
std::optional<Subnet> parse_subnet(const std::string& host) {
  const size_t slash = host.find('/');
  Subnet subnet{.family = host.find(':') == std::string::npos ? AF_INET : AF_INET6};
  if (inet_pton(subnet.family, host.substr(0, slash).c_str(), subnet.bytes.data()) != 1) return std::nullopt;
  const int all = subnet.family == AF_INET ? 32 : 128;
  subnet.bits = slash == std::string::npos ? all : parse_number(host.substr(slash + 1), 0, all).value_or(-1);
  return subnet.bits < 0 ? std::nullopt : std::optional(subnet);
}

bool is_made_of(std::string_view host, std::string_view signs) {
  return !host.empty() && std::ranges::all_of(host, [&](unsigned char letter) {
    return std::isalnum(letter) != 0 || signs.find(static_cast<char>(letter)) != std::string_view::npos;
  });
}

}  // namespace

std::string Address::text() const {
  return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" + std::to_string(port);
}

std::optional<Address> parse_address(std::string_view text, int default_port) {
  const bool has_brackets = text.starts_with('[');
  const size_t end = text.find(has_brackets ? ']' : ':');
  if (has_brackets && end == std::string_view::npos) return std::nullopt;
  Address address{std::string(has_brackets ? text.substr(1, end - 1) : text.substr(0, end)), default_port};
  if (const std::string_view rest = text.substr(address.host.size() + (has_brackets ? 2 : 0)); !rest.empty())
    address.port = rest.starts_with(':') ? parse_number(rest.substr(1), 1, UINT16_MAX).value_or(0) : 0;
  if (address.port == 0 || !(is_made_of(address.host, ".-_") || parse_subnet(address.host)))
    return std::nullopt;
  return address;
}

bool covers(const Address& listed, const Address& named) {
  if (listed.port != named.port || !is_made_of(named.host, ".-_:")) return false;
  const std::optional<Subnet> subnet = parse_subnet(listed.host);
  if (!subnet) return strcasecmp(listed.host.c_str(), named.host.c_str()) == 0;
  const std::optional<Subnet> one = parse_subnet(named.host);
  if (!one || one->family != subnet->family) return false;
  for (int bit = 0; bit < subnet->bits; ++bit) {
    if (((one->bytes[bit / 8] ^ subnet->bytes[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

}  // namespace sluice::engine
