#include "net/http.h"

#include <curl/curl.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <exception>
#include <memory>

namespace sluice::net {
namespace {

constexpr size_t kMaxBodyBytes = size_t{64} << 20;
constexpr size_t kExcerptBytes = 300;

bool is_control(unsigned char c) { return c < ' ' || c == 0x7f; }

std::string_view trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  return first == std::string_view::npos ? ""
                                         : text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

struct Transfer {
  const Request& request;
  Response response;
  std::exception_ptr error;

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // one for each hop of a redirect
      const std::string code(line.substr(std::min(line.size(), line.find(' '))));
      response = {.status = static_cast<int>(std::strtol(code.c_str(), nullptr, 10))};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string name(line.substr(0, colon));
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
      response.headers[name] = trim(line.substr(colon + 1));
    }
  }

  void take_body(std::string_view bytes) {
    if (request.on_body && response.ok()) return request.on_body(response, bytes);
    if (response.body.size() > kMaxBodyBytes) throw ConnectionError("the answer is larger than 64 MiB");
    response.body += bytes;
  }
};

// An exception must not cross libcurl's frames.
template <void (Transfer::*take)(std::string_view)>
size_t callback(char* data, size_t size, size_t count, void* state) {
  auto& transfer = *static_cast<Transfer*>(state);
  try {
    (transfer.*take)({data, size * count});
    return size * count;
  } catch (...) {
    transfer.error = std::current_exception();
    return 0;
  }
}

int poll_cancelled(void* state, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<Transfer*>(state)->request.is_cancelled() ? 1 : 0;
}

curl_socket_t open_allowed_socket(void* state, curlsocktype /*purpose*/, curl_sockaddr* peer) {
  std::array<char, NI_MAXHOST> address{};
  if (::getnameinfo(&peer->addr, peer->addrlen, address.data(), address.size(), nullptr, 0, NI_NUMERICHOST) !=
          0 ||
      !static_cast<Transfer*>(state)->request.may_connect(address.data())) {
    return CURL_SOCKET_BAD;
  }
  return ::socket(peer->family, peer->socktype | SOCK_CLOEXEC, peer->protocol);
}

using HeaderList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

HeaderList make_headers(const Request& request) {
  std::vector<std::string> lines = request.headers;
  if (std::ranges::any_of(request.bearer, is_control)) {
    throw std::runtime_error("the token or API key contains a line break or another control character");
  }
  if (!request.bearer.empty()) lines.push_back("Authorization: Bearer " + request.bearer);
  if (request.body) lines.insert(lines.end(), {"Content-Type: " + request.content_type, "Expect:"});
  curl_slist* list = nullptr;
  for (const std::string& line : lines) list = curl_slist_append(list, line.c_str());
  return {list, curl_slist_free_all};
}

// A libcurl that is bundled with the program knows only the path of the distribution that built it.
const char* certificates_file() {
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    const char* file = std::getenv(name);
    if (file != nullptr && *file != '\0') return file;
  }
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (::access(file, R_OK) == 0) return file;
  }
  return nullptr;
}

// libcurl leaves these to its caller, and users behind a firewall expect what Python and curl(1) do.
void apply_environment(CURL* handle) {
  if (const char* file = certificates_file()) curl_easy_setopt(handle, CURLOPT_CAINFO, file);
  if (std::getenv("no_proxy") == nullptr && std::getenv("NO_PROXY") == nullptr) {
    curl_easy_setopt(handle, CURLOPT_NOPROXY, "localhost,127.0.0.1,::1");
  }
}

}  // namespace

std::string Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Response send(const Request& request) {
  static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> owner(curl_easy_init(), curl_easy_cleanup);
  CURL* handle = owner.get();
  if (initialised != CURLE_OK || handle == nullptr) throw ConnectionError("libcurl failed to start");

  Transfer transfer{request};
  const HeaderList headers = make_headers(request);
  std::array<char, CURL_ERROR_SIZE> message{};
  curl_easy_setopt(handle, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "sluice");
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(handle, CURLOPT_NOBODY, static_cast<long>(request.head));
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, static_cast<long>(request.follow_redirects));
  curl_easy_setopt(handle, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, static_cast<long>(request.connect_seconds));
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, static_cast<long>(request.stall_seconds > 0));
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.stall_seconds));
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, message.data());
  curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, callback<&Transfer::take_header>);
  curl_easy_setopt(handle, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, callback<&Transfer::take_body>);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_TIMEOUT, static_cast<long>(request.total_seconds));
  if (request.is_cancelled) {
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, poll_cancelled);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, &transfer);
  }
  if (request.may_connect) {
    curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_allowed_socket);
    curl_easy_setopt(handle, CURLOPT_OPENSOCKETDATA, &transfer);
  }
  if (request.deletes) curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, "DELETE");
  if (request.body) {
    curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body->size()));
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request.body->data());
  }
  if (request.http2)
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE});
  apply_environment(handle);

  const CURLcode result = curl_easy_perform(handle);
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (result != CURLE_OK)
    throw ConnectionError(excerpt(message[0] != '\0' ? message.data() : curl_easy_strerror(result)));
  return std::move(transfer.response);
}

std::optional<Url> parse_url(const std::string& text, const std::string& base) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  const auto set = [&](const std::string& value) {
    return curl_url_set(url.get(), CURLUPART_URL, value.c_str(), 0) == CURLUE_OK;
  };
  const auto get = [&](CURLUPart part, unsigned flags = 0) {
    char* value = nullptr;
    curl_url_get(url.get(), part, &value, flags);
    const std::unique_ptr<char, decltype(&curl_free)> owner(value, curl_free);
    return std::string(value != nullptr ? value : "");
  };
  if (text.empty() || std::ranges::any_of(text, is_control) || (!base.empty() && !set(base)) || !set(text))
    return std::nullopt;
  return Url{get(CURLUPART_URL), get(CURLUPART_SCHEME), get(CURLUPART_HOST),
             get(CURLUPART_PATH, CURLU_URLDECODE)};
}

std::string escape(std::string_view text, std::string_view keep) {
  constexpr std::string_view kHexDigits = "0123456789ABCDEF";
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::isalnum(byte) != 0 || std::string_view("-._~").find(c) != keep.npos ||
        keep.find(c) != keep.npos) {
      escaped += c;
    } else {
      escaped += {'%', kHexDigits[byte >> 4], kHexDigits[byte & 15]};
    }
  }
  return escaped;
}

std::string excerpt(std::string_view text) {
  text = trim(text);
  size_t length = std::min(text.size(), kExcerptBytes);
  while (length > 0 && length < text.size() && (text[length] & 0xc0) == 0x80) --length;
  std::string line(text.substr(0, length));
  std::ranges::replace_if(line, is_control, ' ');
  return length < text.size() ? line + "..." : line;
}

}  // namespace sluice::net
