#include "llm/multimodal/addresses.h"

#include <gtest/gtest.h>

#include <vector>

namespace sluice::llm {
namespace {

TEST(Addresses, OnlyPublicOnesAreAllowedUnlisted) {
  for (const char* address : {"9.255.255.255", "11.0.0.0", "172.15.255.255", "172.32.0.0", "100.128.0.0",
                              "223.255.255.255", "::ffff:11.0.0.1", "64:ff9b::b00:1", "2a00::1"}) {
    EXPECT_TRUE(is_address_allowed(address, {})) << address;
  }
  for (const char* address : {"0.0.0.0",
                              "10.255.255.255",
                              "100.64.0.1",
                              "127.8.0.1",
                              "169.254.0.1",
                              "172.16.0.0",
                              "172.31.255.255",
                              "192.168.1.1",
                              "224.0.0.1",
                              "255.255.255.255",
                              "::",
                              "::1",
                              "::ffff:127.0.0.1",
                              "::10.0.0.1",
                              "64:ff9b::a00:1",
                              "2002:a00:1::",
                              "fd00::1",
                              "fe80::1",
                              "fe80::1%eth0",
                              "ff02::1",
                              "",
                              "name"}) {
    EXPECT_FALSE(is_address_allowed(address, {})) << address;
  }
}

TEST(Addresses, APrivateOneIsAllowedByItselfOrItsRange) {
  const std::vector<std::string> listed = {"localhost", "192.168.0.7", "10.4.0.0/14",   "[::1]",
                                           "fd00::/8",  "172.16.0.0/", "172.16.0.0/-1", "172.16.0.0/33"};
  for (const char* address : {"192.168.0.7", "10.4.0.0", "10.7.255.255", "::1", "fd12::1"})
    EXPECT_TRUE(is_address_allowed(address, listed)) << address;
  for (const char* address : {"127.0.0.1", "192.168.0.8", "10.8.0.0", "fc00::1", "172.16.0.0"})
    EXPECT_FALSE(is_address_allowed(address, listed)) << address;
}

}  // namespace
}  // namespace sluice::llm
