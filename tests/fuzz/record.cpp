// A file of the disk cache: only the bytes that were written read as a hit. It is tried as a file's name too.
#include <algorithm>
#include <array>
#include <iterator>

#include "engine/kv_transfer/record_file.h"
#include "fuzz/fuzz.h"

using namespace sluice;

namespace {

constexpr engine::Digest kKey{};
constexpr std::array<std::byte, 16> kPayload{};

std::string valid_record() {
  const std::filesystem::path file = fuzz::write_file("true", "");
  fuzz::require(!engine::write_record(file, kKey, kPayload), "a record can be written");
  std::ifstream in(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string written = valid_record();
  // The input is XORed onto a valid record, since the fuzzer would never find a matching checksum.
  std::string contents(fuzz::as_text(data, size));
  for (size_t i = 0; i < std::min(size, written.size()); ++i) contents[i] ^= written[i];
  std::array<std::byte, kPayload.size()> payload{};
  const auto status = engine::read_record(fuzz::write_file("read", contents), kKey, payload);
  fuzz::require((status == engine::KvConnector::Status::kLoaded) == (contents == written),
                "damage is a miss");
  const std::string_view name = fuzz::as_text(data, size);
  if (const auto key = engine::key_of_record(name))
    fuzz::require(name.starts_with(engine::record_name(*key)), "a name gives its own key");
  return 0;
}
