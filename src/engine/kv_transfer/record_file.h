// The disk cache's file format: a magic with the version, a SHA-256 of key and payload, and the payload.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "engine/kv_transfer/kv_connector.h"

namespace sluice::engine {

inline constexpr std::string_view kRecordMagic = "sluice-kv 2\n";
inline constexpr size_t kRecordHeaderBytes = kRecordMagic.size() + sizeof(Digest);

std::string record_header(const Digest& key, std::span<const std::byte> payload);
std::string record_name(const Digest& key);
// The key of a record's file, or of the temporary file that was to become it.
std::optional<Digest> key_of_record(std::string_view name);

// The file appears whole or not at all, and only its owner may read it.
std::error_code write_record(const std::filesystem::path& file, const Digest& key,
                             std::span<const std::byte> payload);

// kDamaged if the file was read, and is no record of this version, key and size.
KvConnector::Status read_record(const std::filesystem::path& file, const Digest& key,
                                std::span<std::byte> payload);

}  // namespace sluice::engine
