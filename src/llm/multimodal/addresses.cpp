#include "llm/multimodal/addresses.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <optional>

namespace sluice::llm {
namespace {

// An IPv4 address is held as ::ffff:A.B.C.D, so that its two spellings are one.
using Address = std::array<uint8_t, 16>;
constexpr int kAddressBits = 128;
constexpr int kBitsBeforeIpv4 = 96;

// From IANA's registries of special-purpose addresses, with multicast.
constexpr std::array kSpecialRanges = {
    "0.0.0.0/8",    "10.0.0.0/8",   "100.64.0.0/10",  "127.0.0.0/8",   "169.254.0.0/16",  "172.16.0.0/12",
    "192.0.0.0/24", "192.0.2.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24",
    "224.0.0.0/3",  "2001::/23",    "2001:db8::/32",  "2002::/16",     "3fff::/20"};

std::optional<Address> parse(std::string text) {
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  if (text.find(':') == std::string::npos) text.insert(0, "::ffff:");
  Address address{};
  return ::inet_pton(AF_INET6, text.c_str(), address.data()) == 1 ? std::optional(address) : std::nullopt;
}

bool is_within(const Address& address, std::string_view range) {
  const size_t slash = range.find('/');
  const std::optional<Address> first = parse(std::string(range.substr(0, slash)));
  int bits = kAddressBits;
  if (slash != std::string_view::npos) {
    uint8_t given = 0;
    const char* end = range.data() + range.size();
    const auto [stop, error] = std::from_chars(range.data() + slash + 1, end, given);
    if (error != std::errc() || stop != end) return false;
    bits = given + (range.find(':') == std::string_view::npos ? kBitsBeforeIpv4 : 0);
  }
  if (!first || bits > kAddressBits) return false;
  for (int bit = 0; bit < bits; ++bit) {
    if (((address[bit / 8] ^ (*first)[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

// A NAT64 gateway passes these on to the IPv4 address that they end in.
Address behind_gateway(Address address) {
  if (!is_within(address, "64:ff9b::/96")) return address;
  std::fill_n(address.begin(), 10, 0);
  address[10] = address[11] = 0xff;
  return address;
}

}  // namespace

bool is_address_allowed(const std::string& address, std::span<const std::string> listed) {
  const std::optional<Address> parsed = parse(address);
  if (!parsed) return false;
  const auto holds = [target = behind_gateway(*parsed)](std::string_view range) {
    return is_within(target, range);
  };
  const bool is_public =
      (holds("0.0.0.0/0") || holds("2000::/3")) && std::ranges::none_of(kSpecialRanges, holds);
  return is_public || std::ranges::any_of(listed, holds);
}

}  // namespace sluice::llm
