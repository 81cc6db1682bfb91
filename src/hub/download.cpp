#include "hub/download.h"

#include <unistd.h>

#include <cstdio>
#include <memory>
#include <utility>

#include "hub/backoff.h"
#include "hub/checksum.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMakeRoom = "make room there, or set HF_HOME to another folder";

// TARGET.incomplete. It has no buffer, so its length is what has arrived.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& target)
      : path_(target.string() + ".incomplete"), file_(std::fopen(path_.c_str(), "abe"), std::fclose) {
    if (!file_) fail();
    std::setvbuf(file_.get(), nullptr, _IONBF, 0);
    size_ = fs::file_size(path_);
  }

  const fs::path& path() const { return path_; }
  uint64_t size() const { return size_; }

  void clear() { fs::resize_file(path_, size_ = 0); }

  void append(std::string_view bytes) {
    if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail();
    size_ += bytes.size();
  }

  void finish(const fs::path& target) {
    if (::fsync(::fileno(file_.get())) != 0 || std::rename(path_.c_str(), target.c_str()) != 0) fail();
  }

 private:
  [[noreturn]] void fail() const { throw_unwritable(path_, {errno, std::generic_category()}); }

  fs::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  uint64_t size_ = 0;
};

void require_disk_space(const RemoteFile& file, const PartialFile& partial) {
  std::error_code error;
  const fs::space_info space = fs::space(partial.path(), error);
  // Some network file systems cannot tell, and report a size of zero.
  if (!file.size || error || space.capacity == 0) return;
  const uint64_t missing = *file.size - partial.size();
  if (space.available >= missing) return;
  throw std::runtime_error(file.name + " needs " + std::to_string(((missing - 1) >> 20) + 1) + " MiB, and " +
                           partial.path().parent_path().string() + " has " +
                           std::to_string(space.available >> 20) + " MiB free; " + kMakeRoom);
}

// Requests the remaining byte range, and appends it to `partial`.
net::Response fetch_rest(const RemoteFile& file, PartialFile& partial, const ProgressHandler& on_progress) {
  if (!file.size) partial.clear();
  net::Request request = file.request;
  if (partial.size() > 0) request.headers.push_back("Range: bytes=" + std::to_string(partial.size()) + "-");
  bool is_first = true;
  request.on_body = [&](const net::Response& response, std::string_view bytes) {
    if (std::exchange(is_first, false) && response.status != 206) partial.clear();
    if (file.size && bytes.size() > *file.size - partial.size())
      throw net::ConnectionError("the file is longer than announced");
    partial.append(bytes);
    if (on_progress && partial.size() < file.size) on_progress({file.name, partial.size(), *file.size});
  };
  net::Response response = net::send(request);
  if (response.ok() && partial.size() < file.size)
    throw net::ConnectionError("the file is shorter than announced");
  return response;
}

std::optional<net::Response> complete(const RemoteFile& file, PartialFile& partial,
                                      const HubOptions& options) {
  Backoff backoff(options.pause);
  for (uint64_t furthest = partial.size(); partial.size() != file.size;) {
    try {
      net::Response response = fetch_rest(file, partial, options.on_progress);
      if (response.ok()) break;
      if (!backoff.retries_after(response)) return response;
    } catch (const net::ConnectionError& error) {
      if (partial.size() > furthest) backoff.reset();
      furthest = std::max(furthest, partial.size());
      if (!backoff.retries_after(error)) throw;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<net::Response> download(const RemoteFile& file, const fs::path& target,
                                      const HubOptions& options) {
  PartialFile partial(target);
  if (partial.size() > file.size.value_or(0)) partial.clear();
  require_disk_space(file, partial);
  // If a resumed download fails its checksum, the old bytes may be at fault, so it is retried once from the
  // start.
  for (bool may_retry = partial.size() > 0;; may_retry = false) {
    if (std::optional<net::Response> refusal = complete(file, partial, options)) return refusal;
    if (matches_etag(partial.path(), file.etag)) break;
    partial.clear();
    if (may_retry) continue;
    throw std::runtime_error(file.name + " arrived damaged (its " +
                             (is_hex(file.etag, 64) ? "SHA-256" : "SHA-1") + " is wrong); try again");
  }
  partial.finish(target);
  if (options.on_progress) options.on_progress({file.name, partial.size(), partial.size()});
  return std::nullopt;
}

void throw_unwritable(const fs::path& file, const std::error_code& cause) {
  const bool is_full = cause == std::errc::no_space_on_device || cause.value() == EDQUOT;
  throw std::runtime_error("cannot write " + file.string() + ": " + cause.message() + "; " +
                           (is_full ? kMakeRoom : "set HF_HOME to a folder that you may write in"));
}

}  // namespace sluice::hub
