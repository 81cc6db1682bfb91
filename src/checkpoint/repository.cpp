#include "checkpoint/repository.h"

#include <unistd.h>

#include <algorithm>
#include <boost/json/parse.hpp>
#include <charconv>
#include <fstream>

#include "checkpoint/download.h"
#include "checkpoint/safetensors.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;
namespace json = boost::json;

// With a copy at hand, a slow hub should not hold up the start.
constexpr int kPatienceWithCopySeconds = 3;
constexpr int kMaxRedirects = 5;

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_plain_name(std::string_view text) {
  return !text.empty() && text.front() != '.' && net::escape(text) == text && text.find('~') == text.npos;
}

std::string text_at(const json::value& object, std::string_view key) {
  const json::value* found = object.is_object() ? object.get_object().if_contains(key) : nullptr;
  return found != nullptr && found->is_string() ? std::string(found->get_string()) : "";
}

// For a large file the hub redirects to its storage, and describes the file in headers of its own.
std::string describe(const net::Response& response, const std::string& linked, const std::string& plain) {
  std::string value = response.header(linked);
  if (value.empty() && response.ok()) value = response.header(plain);
  if (value.starts_with("W/")) value.erase(0, 2);
  std::erase(value, '"');
  return value;
}

}  // namespace

bool is_repository_id(std::string_view text) {
  const size_t slash = text.find('/');
  return is_plain_name(text.substr(0, slash)) &&
         (slash == text.npos || is_plain_name(text.substr(slash + 1))) && text.find("--") == text.npos &&
         text.find("..") == text.npos;
}

Repository::Repository(std::string id, HubOptions options)
    : id_(std::move(id)), options_(std::move(options)) {
  if (!is_repository_id(id_)) {
    throw std::runtime_error(net::excerpt(id_) +
                             " is neither a folder nor a hub id such as Qwen/Qwen3-0.6B; check the path");
  }
  if (options_.revision.empty()) options_.revision = "main";
  if (!is_contained_path(options_.revision)) {
    throw std::runtime_error("--revision must be a branch, tag or commit, not " +
                             net::excerpt(options_.revision));
  }
  while (options_.endpoint.ends_with('/')) options_.endpoint.pop_back();
  std::string name = "models--" + id_;
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  root_ = options_.cache / name;

  list_cached();
  if (options_.offline) {
    offline_cause_ = id_ + " (revision " + options_.revision + ") is not in " + options_.cache.string() +
                     ", and HF_HUB_OFFLINE forbids downloading it; unset that, or give a folder";
  } else {
    try {
      list_remote(!files_.empty());
    } catch (const ModelUnavailable& error) {
      offline_cause_ = error.what();
    }
  }
  if (files_.empty() && !offline_cause_.empty()) throw ModelUnavailable(offline_cause_);
}

void Repository::fetch(const std::string& name) const {
  if (fs::exists(folder() / name)) return;
  if (!offline_cause_.empty()) throw ModelUnavailable(offline_cause_);
  try {
    fetch_blob(name);
  } catch (const net::ConnectionError& error) {
    throw_unreachable(name + " of " + id_, error);
  }
}

void Repository::record_revision() const {
  const fs::path ref = root_ / "refs" / options_.revision;
  if (options_.revision == commit_ || !offline_cause_.empty() || read_text(ref) == commit_) return;
  // A cache that is mounted read-only still serves.
  std::error_code error;
  fs::create_directories(ref.parent_path(), error);
  const fs::path temporary = root_ / ("ref." + std::to_string(::getpid()));
  if (std::ofstream(temporary) << commit_ << std::flush) fs::rename(temporary, ref, error);
}

net::Request Repository::request(const std::string& path) const {
  return {
      .url = options_.endpoint + path, .bearer = options_.token, .stall_seconds = options_.timeout_seconds};
}

void Repository::list_remote(bool has_copy) {
  net::Request listing = request("/api/models/" + id_ + "/revision/" + net::escape(options_.revision));
  if (has_copy) listing.connect_seconds = listing.stall_seconds = kPatienceWithCopySeconds;
  net::Response response;
  try {
    response = net::send(listing);
  } catch (const net::ConnectionError& error) {
    throw_unreachable(id_, error);
  }
  if (!response.ok()) throw_refusal(id_, response);

  json::error_code error;
  const json::value info = json::parse(response.body, error);
  const json::value* siblings = info.is_object() ? info.get_object().if_contains("siblings") : nullptr;
  if (!is_hex(text_at(info, "sha"), 40) || siblings == nullptr || !siblings->is_array()) {
    throw ModelUnavailable(options_.endpoint + " did not answer like a Hugging Face hub; check HF_ENDPOINT");
  }
  commit_ = text_at(info, "sha");
  files_.clear();
  for (const json::value& sibling : siblings->get_array()) {
    if (std::string name = text_at(sibling, "rfilename"); is_contained_path(name))
      files_.push_back(std::move(name));
  }
}

void Repository::list_cached() {
  commit_ = options_.revision;
  if (!is_hex(commit_, 40)) std::ifstream(root_ / "refs" / options_.revision) >> commit_;
  if (!is_hex(commit_, 40)) return;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder(), error)) {
    if (entry.is_regular_file(error)) files_.push_back(entry.path().lexically_relative(folder()));
  }
  std::ranges::sort(files_);
}

void Repository::fetch_blob(const std::string& name) const {
  const net::Request get = request("/" + id_ + "/resolve/" + commit_ + "/" + net::escape(name, "/"));
  net::Request head = get;
  head.head = true;
  head.follow_redirects = false;
  net::Response response = net::send(head);
  // A redirect within the hub is a renamed repository or a small file, and leads to the description.
  for (int hops = 0;
       hops < kMaxRedirects && response.status / 100 == 3 && response.header("x-linked-size").empty();
       ++hops) {
    const std::string location = response.header("location");
    const std::string origin = head.url.substr(0, head.url.find('/', head.url.find("//") + 2));
    if (!location.starts_with('/') && !location.starts_with(origin + "/")) head.bearer.clear();
    head.url = location.starts_with('/') ? origin + location : location;
    response = net::send(head);
  }
  if (response.status >= 400) throw_refusal(name + " of " + id_, response);

  const std::string etag = describe(response, "x-linked-etag", "etag");
  const std::string size = describe(response, "x-linked-size", "content-length");
  Download file{.request = get,
                .name = name,
                .sha256 = is_hex(etag, 64) ? etag : "",
                .target = root_ / "blobs" / etag,
                .lock = options_.cache / ".locks" / root_.filename() / (etag + ".lock")};
  if (!is_plain_name(etag) ||
      std::from_chars(size.data(), size.data() + size.size(), file.size).ec != std::errc()) {
    throw ModelUnavailable(options_.endpoint + " gave no ETag or size for " + name + "; check HF_ENDPOINT");
  }
  if (const auto refusal = download(file, options_.on_progress)) throw_refusal(name + " of " + id_, *refusal);

  const fs::path link = folder() / name;
  fs::create_directories(link.parent_path());
  std::error_code error;
  if (!fs::exists(link)) fs::remove(link, error);  // a link whose blob was deleted
  fs::create_symlink(file.target.lexically_relative(link.parent_path()), link, error);
  if (!fs::exists(link)) fs::rename(file.target, link);  // on a file system without links
}

void Repository::throw_refusal(const std::string& what, const net::Response& response) const {
  std::string said = response.header("x-error-message");
  if (said.empty() && !response.body.starts_with('<')) said = response.body;
  std::string remedy = "try again later";
  if (response.header("x-error-code") == "RevisionNotFound") {
    remedy = "check --revision " + options_.revision;
  } else if (response.status == 401 || response.status == 403 || response.status == 404) {
    remedy = "check the name; for a gated or private model, set HF_TOKEN to a token that has access";
  }
  throw ModelUnavailable("the hub refused " + what + " (HTTP " + std::to_string(response.status) +
                         (said.empty() ? "" : ": " + net::excerpt(said)) + "); " + remedy);
}

void Repository::throw_unreachable(const std::string& what, const net::ConnectionError& error) const {
  throw ModelUnavailable("cannot get " + what + " from " + options_.endpoint + " (" + error.what() +
                         "); check the network and try again, which resumes the download");
}

}  // namespace sluice::checkpoint
