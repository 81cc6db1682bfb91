// Limits that would cost too much to reach through a running server.
#include <gmock/gmock.h>

#include "conversation/error.h"
#include "service/held_bytes.h"

namespace sluice::service {
namespace {

auto is_overloaded() {
  return testing::Throws<RequestError>(testing::Property(&RequestError::kind, ErrorKind::kOverloaded));
}

TEST(HeldBytes, RefusesOthersUntilTheHolderLetsGo) {
  const HeldBytes held("sound", 100);
  const std::shared_ptr<void> first = held.hold(100);
  EXPECT_NO_THROW(held.check_room());
  std::shared_ptr<void> second = held.hold(500);
  EXPECT_THAT([&] { held.check_room(); }, is_overloaded());
  EXPECT_NO_THROW(held.check_room(500));
  second.reset();
  EXPECT_NO_THROW(held.check_room());
}

}  // namespace
}  // namespace sluice::service
