#include "hub/hub_api.h"

#include <algorithm>
#include <boost/json/parse.hpp>
#include <charconv>
#include <utility>

#include "checkpoint/paths.h"
#include "hub/backoff.h"
#include "hub/checksum.h"

namespace sluice::hub {
namespace {

namespace json = boost::json;

// With a cached copy, a slow hub should not delay start-up.
constexpr int kTimeoutWhenCachedSeconds = 3;
// Until the hub has answered once, a failure probably means a wrong endpoint, so it is reported early.
constexpr int kListingRetries = 2;
constexpr int kMaxRedirects = 10;  // as net::send
constexpr size_t kMaxNameLength = 96;
constexpr size_t kMaxEtagLength = 200;  // leaves room for ".incomplete" in a file's name

bool is_word_character(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= kMaxNameLength && is_word_character(text.front()) &&
         is_word_character(text.back()) &&
         std::ranges::all_of(text, [](char c) { return is_word_character(c) || c == '-' || c == '.'; });
}

bool is_repository_id(std::string_view text) {
  const size_t slash = text.find('/');
  return is_name(text.substr(0, slash)) && (slash == text.npos || is_name(text.substr(slash + 1))) &&
         text.find("--") == text.npos && text.find("..") == text.npos && !text.ends_with(".git");
}

bool is_blob_name(std::string_view etag) {
  return !etag.empty() && etag.size() <= kMaxEtagLength &&
         std::ranges::all_of(etag, [](char c) { return is_word_character(c) || c == '-'; });
}

std::string text_at(const json::value& object, std::string_view key) {
  const json::value* found = object.is_object() ? object.get_object().if_contains(key) : nullptr;
  return found != nullptr && found->is_string() ? std::string(found->get_string()) : "";
}

std::string bare_etag(std::string header) {
  if (header.starts_with("W/")) header.erase(0, 2);
  std::erase(header, '"');
  return header;
}

std::optional<uint64_t> byte_count(const std::string& header) {
  uint64_t count = 0;
  const auto [end, error] = std::from_chars(header.data(), header.data() + header.size(), count);
  return error == std::errc() && *end == '\0' ? std::optional(count) : std::nullopt;
}

// The scheme, host and port, of an address that net::parse_url wrote.
std::string origin_of(const net::Url& url) {
  return url.text.substr(0, url.text.find('/', url.text.find("//") + 2));
}

std::string without_password(std::string address) {
  const size_t scheme = address.find("//");
  const size_t host = scheme == std::string::npos ? 0 : scheme + 2;
  const size_t at = address.rfind('@', address.find('/', host));
  return at == std::string::npos || at < host ? address : address.erase(host, at + 1 - host);
}

// False if the redirect has no valid Location. The token is never sent to another origin.
bool follow(const net::Response& redirect, net::Request& request) {
  const std::optional<net::Url> from = net::parse_url(request.url);
  const std::optional<net::Url> to = net::parse_url(redirect.header("location"), request.url);
  if (!from || !to) return false;
  if (origin_of(*to) != origin_of(*from)) request.bearer.clear();
  request.url = to->text;
  return true;
}

}  // namespace

HubApi::HubApi(std::string id, HubOptions options) : id_(std::move(id)), options_(std::move(options)) {
  if (!is_repository_id(id_)) {
    throw std::runtime_error(net::excerpt(id_) +
                             " is neither a folder nor a hub id such as Qwen/Qwen3-0.6B; check the path");
  }
  if (options_.revision.empty()) options_.revision = "main";
  if (!checkpoint::is_contained_path(options_.revision)) {
    throw std::runtime_error("--revision must be a branch, tag or commit, not " +
                             net::excerpt(options_.revision));
  }
  while (options_.endpoint.ends_with('/')) options_.endpoint.pop_back();
}

Listing HubApi::list(bool is_cached) const {
  net::Request ask = request("/api/models/" + id_ + "/revision/" + net::escape(options_.revision),
                             options_.metadata_timeout_seconds);
  if (is_cached)
    ask.connect_seconds = ask.stall_seconds = std::min(ask.stall_seconds, kTimeoutWhenCachedSeconds);
  net::Response response;
  try {
    Backoff backoff(options_.pause, is_cached ? 0 : kListingRetries);
    do {
      response = net::send(ask);
    } while (backoff.retries_after(response));
  } catch (const net::ConnectionError& error) {
    throw_unreachable(id_, error);
  }
  if (!response.ok()) throw_http_error(id_, response);

  json::error_code error;
  const json::value info = json::parse(response.body, error);
  const json::value* siblings = info.is_object() ? info.get_object().if_contains("siblings") : nullptr;
  Listing listing{text_at(info, "sha")};
  if (!is_hex(listing.commit, 40) || siblings == nullptr || !siblings->is_array())
    throw_bad_endpoint("did not answer like a Hugging Face hub");
  for (const json::value& sibling : siblings->get_array()) {
    if (std::string name = text_at(sibling, "rfilename"); checkpoint::is_contained_path(name))
      listing.files.push_back(std::move(name));
  }
  return listing;
}

RemoteFile HubApi::file_metadata(const std::string& commit, const std::string& name) const {
  const std::string path = "/" + id_ + "/resolve/" + commit + "/" + net::escape(name, "/");
  RemoteFile file{.request = request(path, options_.timeout_seconds), .name = name};
  net::Request head = request(path, options_.metadata_timeout_seconds);
  head.head = true;
  head.follow_redirects = false;
  // The hub gives a file's ETag and size in the X-Linked headers of its redirect. They take precedence over
  // the CDN's headers, whose ETag is a different hash.
  for (int hops = 0;; ++hops) {
    const net::Response response = send_with_retries(head, name + " of " + id_);
    if (response.status >= 400) throw_http_error(name + " of " + id_, response);
    if (file.etag.empty()) file.etag = bare_etag(response.header("x-linked-etag"));
    if (file.etag.empty() && response.ok()) file.etag = bare_etag(response.header("etag"));
    if (!file.size) file.size = byte_count(response.header("x-linked-size"));
    if (!file.size && response.ok()) file.size = byte_count(response.header("content-length"));
    if (response.ok() || (file.size && !file.etag.empty())) break;
    if (hops == kMaxRedirects || !follow(response, head))
      throw_bad_endpoint("redirects " + name + " to no file");
  }
  if (!is_blob_name(file.etag)) throw_bad_endpoint("gave no usable ETag for " + name);
  return file;
}

void HubApi::fetch(const RemoteFile& file, const std::filesystem::path& target) const {
  const std::string what = file.name + " of " + id_;
  try {
    if (const auto refusal = download(file, target, options_)) throw_http_error(what, *refusal);
  } catch (const net::ConnectionError& error) {
    throw_unreachable(what, error);
  }
}

void HubApi::fetch_start(const RemoteFile& file, size_t length, std::string& start) const {
  struct Enough : std::exception {};
  const std::string what = file.name + " of " + id_;
  for (Backoff backoff(options_.pause, 1);;) {
    net::Request request = file.request;
    request.headers.push_back("Range: bytes=" + std::to_string(start.size()) + "-" +
                              std::to_string(length - 1));
    bool is_first = true;
    request.on_body = [&](const net::Response& response, std::string_view bytes) {
      if (std::exchange(is_first, false) && response.status != 206) start.clear();
      start += bytes;
      // A mirror may ignore the range, or its end.
      if (start.size() > length) throw Enough();
    };
    try {
      const net::Response response = net::send(request);
      if (response.ok() && start.size() < length)
        throw net::ConnectionError("the file is shorter than announced");
      if (response.ok()) return;
      if (!backoff.retries_after(response)) throw_http_error(what, response);
    } catch (const Enough&) {
      return;
    } catch (const net::ConnectionError& error) {
      if (start.size() >= length) return;
      if (!backoff.retries_after(error)) throw_unreachable(what, error);
    }
  }
}

net::Request HubApi::request(const std::string& path, int timeout_seconds) const {
  // Lengths and ranges would otherwise be those of a compressed copy.
  return {.url = options_.endpoint + path,
          .bearer = options_.token,
          .headers = {"Accept-Encoding: identity"},
          .stall_seconds = timeout_seconds};
}

net::Response HubApi::send_with_retries(const net::Request& request, const std::string& what) const {
  for (Backoff backoff(options_.pause);;) {
    try {
      net::Response response = net::send(request);
      if (!backoff.retries_after(response)) return response;
    } catch (const net::ConnectionError& error) {
      if (!backoff.retries_after(error)) throw_unreachable(what, error);
    }
  }
}

std::string HubApi::remedy(const net::Response& refusal) const {
  const std::string code = refusal.header("x-error-code");
  if (code == "RevisionNotFound") return "check --revision " + options_.revision;
  if (code == "EntryNotFound") return "the repository lacks that file, so choose another --revision or model";
  if (code == "GatedRepo") {
    return "accept the model's terms at " + without_password(options_.endpoint) + "/" + id_ +
           ", and set HF_TOKEN to a token of that account";
  }
  if (refusal.header("x-error-message") == "Invalid credentials in Authorization header")
    return "the token is wrong or has expired, so replace or unset HF_TOKEN and the token file";
  if (refusal.status == 401 || refusal.status == 403 || refusal.status == 404)
    return "check the name; for a gated or private model, set HF_TOKEN to a token that has access";
  const std::optional<std::chrono::seconds> pause = retry_after(refusal);
  return pause ? "try again in " + std::to_string(pause->count()) + " seconds" : "try again later";
}

void HubApi::throw_http_error(const std::string& what, const net::Response& response) const {
  std::string said = response.header("x-error-message");
  if (said.empty() && !response.body.starts_with('<')) said = response.body;
  const std::string message = "the hub refused " + what + " (HTTP " + std::to_string(response.status) +
                              (said.empty() ? "" : ": " + net::excerpt(said)) + "); " + remedy(response);
  if (response.header("x-error-code") == "RevisionNotFound") throw UnknownRevision(message);
  throw ModelUnavailable(message);
}

void HubApi::throw_unreachable(const std::string& what, const net::ConnectionError& error) const {
  throw ModelUnavailable("cannot get " + what + " from " + without_password(options_.endpoint) + " (" +
                         error.what() + "); check the network and try again, which resumes the download");
}

void HubApi::throw_bad_endpoint(const std::string& symptom) const {
  throw ModelUnavailable(without_password(options_.endpoint) + " " + symptom + "; check HF_ENDPOINT");
}

}  // namespace sluice::hub
