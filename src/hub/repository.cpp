#include "hub/repository.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <tuple>

#include "checkpoint/paths.h"
#include "hub/checksum.h"
#include "hub/parallel.h"
#include "hub/preview.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

void make_folder_for(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) throw_unwritable(file, error);
}

// An exclusive lock on one blob, among processes that share the cache. The kernel releases it on exit.
class BlobLock {
 public:
  explicit BlobLock(const fs::path& file) {
    make_folder_for(file);
    constexpr mode_t kSharedWithGroup = 0664;
    descriptor_ = ::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kSharedWithGroup);
    if (descriptor_ < 0) throw_unwritable(file, last_error());
    ::fchmod(descriptor_, kSharedWithGroup);
    // On a file system without locks, the checksum is the only guard.
    while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  BlobLock(const BlobLock&) = delete;
  BlobLock& operator=(const BlobLock&) = delete;
  ~BlobLock() { ::close(descriptor_); }

 private:
  int descriptor_ = -1;
};

// Atomic: a reader sees the old text or the new, even if the writer crashes.
std::error_code replace_file(const fs::path& file, std::string_view text, const fs::path& scratch_folder) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) return error;
  // Containers that share a volume often have the same process id.
  const fs::path temporary = scratch_folder / (std::to_string(std::random_device()()) + ".tmp");
  const int descriptor = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return last_error();
  errno = ENOSPC;  // which a short write does not set
  if (::write(descriptor, text.data(), text.size()) != std::ssize(text) || ::fsync(descriptor) != 0 ||
      ::rename(temporary.c_str(), file.c_str()) != 0) {
    error = last_error();
    ::unlink(temporary.c_str());
  }
  ::close(descriptor);
  return error;
}

// By the Cache Directory Tagging Specification. A cache without the tag works as well.
void exclude_from_backups(const fs::path& cache) {
  const fs::path tag = cache / "CACHEDIR.TAG";
  if (fs::exists(tag)) return;
  std::ignore = replace_file(tag, "Signature: 8a477f597d28d172789f06886806bc55\n", cache);
}

// A user who is told to delete a truncated file deletes the link, and its blob is still there.
bool is_complete(const fs::path& blob, const RemoteFile& file) {
  std::error_code error;
  const uint64_t size = fs::file_size(blob, error);
  return !error && size == file.size.value_or(size);
}

void link_blob(const fs::path& blob, const fs::path& link, bool symlinks) {
  make_folder_for(link);
  std::error_code error;
  fs::remove(link, error);  // a link whose blob was deleted
  if (symlinks) fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (symlinks && !error) return;
  // Other snapshots may have links to the blob, so it is moved only if the file system has no links.
  if (!symlinks) fs::create_hard_link(fs::canonical(blob), link, error);
  if (error && error != std::errc::no_space_on_device) fs::rename(blob, link, error);
  if (error) throw_unwritable(link, error);
}

}  // namespace

Repository::Repository(std::string id, HubOptions options) : hub_(std::move(id), std::move(options)) {
  std::string name = "models--" + hub_.id();
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  root_ = checkpoint::expand_home(hub_.options().cache) / name;

  list_cached();
  if (hub_.options().offline) {
    offline_cause_ = hub_.id() + " (revision " + hub_.options().revision + ") is not in " +
                     root_.parent_path().string() +
                     ", and HF_HUB_OFFLINE forbids downloading it; unset that, or give a folder";
  } else {
    try {
      listing_ = hub_.list(!files().empty());
    } catch (const UnknownRevision&) {
      throw;
    } catch (const ModelUnavailable& error) {
      offline_cause_ = error.what();
    }
  }
  if (files().empty() && !offline_cause_.empty()) throw ModelUnavailable(offline_cause_);
}

void Repository::fetch(const std::string& name) const {
  const fs::path link = folder() / name;
  if (fs::exists(link)) return;
  if (!offline_cause_.empty()) throw ModelUnavailable(offline_cause_);
  const RemoteFile file = hub_.file_metadata(listing_.commit, name);
  const fs::path cache = root_.parent_path();
  const BlobLock lock(cache / ".locks" / root_.filename() / (file.etag + ".lock"));
  if (fs::exists(link)) return;
  exclude_from_backups(cache);
  const fs::path blob = root_ / "blobs" / file.etag;
  make_folder_for(blob);
  if (!is_complete(blob, file)) hub_.fetch(file, blob);
  link_blob(blob, link, hub_.options().symlinks);
}

void Repository::fetch(const std::vector<std::string>& names) const {
  std::vector<std::string> missing = names;
  std::erase_if(missing, [&](const std::string& name) { return fs::exists(folder() / name); });
  for_each_in_parallel(missing.size(), hub_.options().parallel_downloads,
                       [&](size_t i) { fetch(missing[i]); });
}

bool Repository::approves(const std::vector<std::string>& weights, const std::string& model) const {
  std::vector<std::string> missing = weights;
  std::erase_if(missing, [&](const std::string& name) { return fs::exists(folder() / name); });
  if (missing.empty() || !hub_.options().approve) return true;
  if (!offline_cause_.empty()) throw ModelUnavailable(offline_cause_);
  const Preview preview(hub_, listing_.commit, folder(), missing);
  return hub_.options().approve({model.empty() ? preview.folder() : preview.folder() / model,
                                 preview.missing_bytes(), preview.no_headers_cause()});
}

void Repository::record_revision() const {
  if (!offline_cause_.empty() || cached_commit() == listing_.commit) return;
  const fs::path ref = root_ / "refs" / hub_.options().revision;
  // A read-only cache still works. A full disk is an error, since without the ref an offline start would
  // fail.
  const std::error_code error = replace_file(ref, listing_.commit, root_);
  if (error == std::errc::no_space_on_device || error.value() == EDQUOT) throw_unwritable(ref, error);
}

std::string Repository::cached_commit() const {
  std::string commit = hub_.options().revision;
  if (!is_hex(commit, 40)) std::ifstream(root_ / "refs" / commit) >> commit;
  return is_hex(commit, 40) ? commit : "";
}

void Repository::list_cached() {
  listing_.commit = cached_commit();
  if (listing_.commit.empty()) return;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder(), error)) {
    if (entry.is_regular_file(error)) listing_.files.push_back(entry.path().lexically_relative(folder()));
  }
  std::ranges::sort(listing_.files);
}

}  // namespace sluice::hub
