#include "checkpoint/download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <memory>
#include <thread>
#include <utility>

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr int kAttempts = 4;
constexpr std::chrono::milliseconds kFirstDelay{100};

[[noreturn]] void throw_unwritable(const fs::path& file) {
  throw std::runtime_error("cannot write " + file.string() + ": " + std::generic_category().message(errno) +
                           "; make room there, or set HF_HOME to another folder");
}

File open_to_append(const fs::path& path) {
  std::error_code error;  // opening says more
  fs::create_directories(path.parent_path(), error);
  File file(std::fopen(path.c_str(), "abe"), std::fclose);
  if (!file) throw_unwritable(path);
  std::setvbuf(file.get(), nullptr, _IONBF, 0);
  return file;
}

std::string sha256_of(const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr);
  std::ifstream in(path, std::ios::binary);
  std::vector<char> buffer(size_t{1} << 20);
  while (in.read(buffer.data(), std::ssize(buffer)).gcount() > 0)
    EVP_DigestUpdate(context.get(), buffer.data(), in.gcount());
  std::array<unsigned char, 32> sum{};
  EVP_DigestFinal_ex(context.get(), sum.data(), nullptr);
  std::string hex;
  for (const unsigned char byte : sum) hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return hex;
}

// Asks for what `partial` lacks, and appends it.
net::Response fetch_rest(const Download& file, const fs::path& partial, const ProgressHandler& on_progress) {
  const File out = open_to_append(partial);
  uint64_t done = fs::file_size(partial);
  net::Request request = file.request;
  if (done > 0) request.headers.push_back("Range: bytes=" + std::to_string(done) + "-");
  bool is_first = true;
  request.on_body = [&](const net::Response& response, std::string_view bytes) {
    if (std::exchange(is_first, false) && response.status != 206) fs::resize_file(partial, done = 0);
    if (bytes.size() > file.size - done) throw net::ConnectionError("the file is longer than announced");
    if (std::fwrite(bytes.data(), 1, bytes.size(), out.get()) != bytes.size()) throw_unwritable(partial);
    done += bytes.size();
    if (on_progress && done < file.size) on_progress({file.name, done, file.size});
  };
  net::Response response = net::send(request);
  if (response.ok() && done < file.size) throw net::ConnectionError("the file is shorter than announced");
  if (response.status >= 500 || response.status == 429)
    throw net::ConnectionError("HTTP " + std::to_string(response.status));
  return response;
}

std::optional<net::Response> complete(const Download& file, const fs::path& partial,
                                      const ProgressHandler& on_progress) {
  uint64_t furthest = fs::file_size(partial);
  for (int failures = 0; fs::file_size(partial) < file.size;) {
    try {
      net::Response response = fetch_rest(file, partial, on_progress);
      if (!response.ok()) return response;
    } catch (const net::ConnectionError&) {
      if (fs::file_size(partial) > furthest) failures = 0;
      furthest = std::max<uint64_t>(furthest, fs::file_size(partial));
      if (++failures == kAttempts) throw;
      std::this_thread::sleep_for(kFirstDelay * failures * failures);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<net::Response> download(const Download& file, const ProgressHandler& on_progress) {
  const File lock = open_to_append(file.lock);
  ::flock(::fileno(lock.get()), LOCK_EX);
  if (fs::exists(file.target)) return std::nullopt;

  const fs::path partial = file.target.string() + ".incomplete";
  const File out = open_to_append(partial);
  if (fs::file_size(partial) > file.size) fs::resize_file(partial, 0);
  const uint64_t missing = file.size - fs::file_size(partial);
  if (const uint64_t room = fs::space(partial).available; room < missing) {
    throw std::runtime_error(file.name + " needs " + std::to_string(missing >> 20) + " MiB, and " +
                             file.target.parent_path().string() + " has " + std::to_string(room >> 20) +
                             " MiB free; make room there, or set HF_HOME to another folder");
  }
  // What an earlier run left may be the damaged part, so that earns one fresh try.
  for (bool may_retry = missing < file.size;; may_retry = false) {
    if (std::optional<net::Response> refusal = complete(file, partial, on_progress)) return refusal;
    if (file.sha256.empty() || sha256_of(partial) == file.sha256) break;
    fs::resize_file(partial, 0);
    if (!may_retry)
      throw std::runtime_error(file.name + " arrived damaged (its SHA-256 is wrong); try again");
  }
  if (::fsync(::fileno(out.get())) != 0) throw_unwritable(partial);
  fs::rename(partial, file.target);
  if (on_progress) on_progress({file.name, file.size, file.size});
  return std::nullopt;
}

ProgressHandler print_progress() {
  const bool is_terminal = ::isatty(STDERR_FILENO) == 1;
  const std::chrono::milliseconds interval(is_terminal ? 100 : 5000);
  return [=, last = Clock::time_point()](const DownloadProgress& progress) mutable {
    const bool is_done = progress.done == progress.total;
    if (!is_done && Clock::now() - last < interval) return;
    last = Clock::now();
    const bool is_small = progress.total < 1'000'000;
    const auto scaled = [&](uint64_t bytes) { return static_cast<double>(bytes) / (is_small ? 1e3 : 1e6); };
    std::fprintf(stderr, "%sDownloading %s: %.1f of %.1f %s (%.0f%%)%s", is_terminal ? "\r\033[K" : "",
                 progress.file.c_str(), scaled(progress.done), scaled(progress.total), is_small ? "kB" : "MB",
                 is_done ? 100 : 100 * scaled(progress.done) / scaled(progress.total),
                 is_terminal && !is_done ? "" : "\n");
  };
}

}  // namespace sluice::checkpoint
