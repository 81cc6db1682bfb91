// The hub client against a mock that, like the real hub, redirects large files to another host.
#include "hub/hub.h"

#include <gmock/gmock.h>

#include <deque>
#include <fstream>
#include <future>
#include <map>

#include "checkpoint/checkpoint.h"
#include "scoped_variables.h"
#include "support/mock_server.h"
#include "support/temporary_folder.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kCommit(40, 'a');
const std::string kWeights(1000, 'w');
const std::string kWeightsSum = "04ffd92aef8aafe6f4f8388bc9f7c5b0d39eae37128b1ca693647b8569f8e629";
const std::string kListing = "GET /api/";
const std::string kConfigHead = "HEAD /org/model/resolve/" + kCommit + "/config.json";
const std::string kWeightsHead = "HEAD /org/model/resolve/" + kCommit + "/model.safetensors";
const std::string kWeightsGet = "GET /blob";

class Hub : public testing::Test {
 protected:
  // Gives `answers` in turn, in place of the usual ones, to requests that begin like `start`.
  void interpose(const std::string& start, const std::vector<std::string>& answers) {
    interposed[start].assign(answers.begin(), answers.end());
  }

  std::optional<std::string> next_interposed(const MockRequest& request) {
    for (auto& [start, answers] : interposed) {
      if (answers.empty() || !request.head.starts_with(start)) continue;
      std::string next = std::move(answers.front());
      answers.pop_front();
      return next;
    }
    return std::nullopt;
  }

  std::string answer(const MockRequest& request) {
    if (const auto other = next_interposed(request)) return *other;
    if (status != 200) return http_answer(status, "", "X-Error-Message: Access is restricted\r\n");
    if (request.path.starts_with("/api/models/org/model/revision/")) {
      std::string list = R"({"rfilename":"../../escape.jinja"})";
      for (const auto& [name, bytes] : files) list += R"(,{"rfilename":")" + name + "\"}";
      return http_answer(200, R"({"sha":")" + commit + R"(","siblings":[)" + list + "]}");
    }
    const std::string resolve = "/org/model/resolve/" + commit + "/";
    if (request.path.starts_with("/small/")) {
      const std::string& bytes = files.at(request.path.substr(7));
      return http_answer(200, bytes,
                         "ETag: W/\"" + std::to_string(std::hash<std::string>()(bytes)) + "\"\r\n");
    }
    if (!request.path.starts_with(resolve)) return http_answer(404, "");
    const std::string name = request.path.substr(resolve.size());
    if (files.at(name) != kWeights) return http_answer(307, "moved", "Location: /small/" + name + "\r\n");
    return http_answer(302, "",
                       "Location: " + storage.url() + "/blob\r\nX-Linked-Size: 1000\r\nX-Linked-ETag: \"" +
                           kWeightsSum + "\"\r\n");
  }

  std::string serve_weights(const MockRequest& request) {
    if (const auto other = next_interposed(request)) return *other;
    const std::string range = honours_ranges ? request.header("Range") : "";
    const std::string rest = stored.substr(range.empty() ? 0 : std::stoul(range.substr(6)));
    const std::string whole = http_answer(range.empty() ? 200 : 206, rest);
    return whole.substr(0, whole.size() - rest.size() + bytes_per_connection);
  }

  fs::path locate() { return locate_model("org/model", options); }
  void expect_refusal(const testing::Matcher<std::string>& message) {
    EXPECT_THAT([&] { locate(); }, ThrowsMessage<std::runtime_error>(message));
  }
  fs::path root() const { return cache.path() / "models--org--model"; }
  void leave_partial(const std::string& bytes) {
    fs::create_directories(root() / "blobs");
    std::ofstream(root() / "blobs" / (kWeightsSum + ".incomplete")) << bytes;
  }

  std::map<std::string, std::string> files{{"config.json", "{}"},
                                           {"chat_template.jinja", "hi"},
                                           {"model.safetensors", kWeights},
                                           {"original/model.safetensors", "huge"},
                                           {"pytorch_model.bin", "huge"}};
  std::string commit = kCommit;
  std::string stored = kWeights;
  int status = 200;
  bool honours_ranges = true;
  size_t bytes_per_connection = 1000;
  std::map<std::string, std::deque<std::string>> interposed;
  std::vector<int64_t> pauses;
  TemporaryFolder cache;
  MockServer storage{[this](const MockRequest& request) { return serve_weights(request); }};
  MockServer hub{[this](const MockRequest& request) { return answer(request); }};
  HubOptions options{
      .endpoint = hub.url() + "/",
      .cache = cache.path(),
      .token = "secret",
      .pause = [this](std::chrono::seconds length, const std::string&) { pauses.push_back(length.count()); }};
};

TEST_F(Hub, DownloadsOnlyNeededFilesIntoTheStandardCacheLayout) {
  std::vector<std::string> finished;
  options.on_progress = [&](const DownloadProgress& progress) {
    if (progress.done == progress.total) finished.push_back(progress.file);
  };
  const fs::path folder = locate();
  EXPECT_EQ(folder, root() / "snapshots" / kCommit);
  EXPECT_EQ(checkpoint::read_text(root() / "refs/main"), kCommit);
  EXPECT_EQ(fs::read_symlink(folder / "model.safetensors"), "../../blobs/" + kWeightsSum);
  EXPECT_EQ(checkpoint::read_text(folder / "model.safetensors"), kWeights);
  EXPECT_EQ(checkpoint::read_text(folder / "config.json"), "{}");
  EXPECT_THAT(*checkpoint::read_text(cache.path() / "CACHEDIR.TAG"),
              testing::StartsWith("Signature: 8a477f597d28d172789f06886806bc55"));
  EXPECT_EQ(fs::status(cache.path() / ".locks/models--org--model" / (kWeightsSum + ".lock")).permissions(),
            fs::perms(0664));
  EXPECT_THAT(finished, ElementsAre("chat_template.jinja", "config.json", "model.safetensors"));

  for (const MockRequest& request : hub.requests()) {
    EXPECT_EQ(request.header("Authorization"), "Bearer secret");
    EXPECT_EQ(request.header("Accept-Encoding"), "identity");
  }
  EXPECT_EQ(storage.requests().at(0).header("Authorization"), "");
  const size_t asked = hub.requests().size();
  EXPECT_EQ(locate(), folder);
  EXPECT_EQ(hub.requests().size(), asked + 1);
}

TEST_F(Hub, ResumesAfterACrashAndAfterBrokenConnections) {
  leave_partial(kWeights.substr(0, 400));
  bytes_per_connection = 300;
  EXPECT_EQ(checkpoint::read_text(locate() / "model.safetensors"), kWeights);
  ASSERT_EQ(storage.requests().size(), 2);
  EXPECT_EQ(storage.requests()[0].header("Range"), "bytes=400-");
  EXPECT_EQ(storage.requests()[1].header("Range"), "bytes=700-");
}

TEST_F(Hub, StartsAgainWhereRangesAreIgnored) {
  leave_partial("www");
  honours_ranges = false;
  EXPECT_EQ(checkpoint::read_text(locate() / "model.safetensors"), kWeights);
  EXPECT_EQ(storage.requests().size(), 1);
}

TEST_F(Hub, NeverKeepsDamagedWeights) {
  stored[500] = 'x';
  EXPECT_THAT([&] { locate(); }, ThrowsMessage<std::runtime_error>(HasSubstr("SHA-256")));
  EXPECT_FALSE(fs::exists(root() / "blobs" / kWeightsSum));
  stored = kWeights;
  leave_partial("damaged");
  EXPECT_EQ(checkpoint::read_text(locate() / "model.safetensors"), kWeights);
}

TEST_F(Hub, FetchesTheShardsThatTheIndexNames) {
  files.erase("model.safetensors");
  files.insert({{"model.safetensors.index.json", R"({"weight_map":{"x":"a.safetensors"}})"},
                {"a.safetensors", kWeights},
                {"consolidated.safetensors", "huge"}});
  EXPECT_TRUE(fs::exists(locate() / "a.safetensors"));
  EXPECT_FALSE(fs::exists(locate() / "consolidated.safetensors"));
}

TEST_F(Hub, FetchesOnlyChosenFilesOrConfigs) {
  const auto choose = [](const std::string& name) {
    return [name](const auto&) { return std::vector{name}; };
  };
  const fs::path folder = fetch_files("org/model", choose("original/model.safetensors"), options);
  EXPECT_EQ(checkpoint::read_text(folder / "original/model.safetensors"), "huge");
  EXPECT_THROW(fetch_files("org/model", choose("absent.gguf"), options), ModelUnavailable);
  options.weights = false;
  EXPECT_TRUE(fs::exists(locate() / "config.json"));
  options.weights = options.offline = true;
  EXPECT_THAT([&] { locate(); }, ThrowsMessage<ModelUnavailable>(HasSubstr("HF_HUB_OFFLINE")));
}

TEST_F(Hub, KeepsRevisionsApart) {
  locate();
  commit = std::string(40, 'b');
  options.revision = "refs/pr/1";
  EXPECT_EQ(locate().filename(), commit);
  EXPECT_THAT(hub.requests(),
              testing::Contains(testing::Field(&MockRequest::path, HasSubstr("/revision/refs%2Fpr%2F1"))));
  EXPECT_EQ(storage.requests().size(), 1);
  options.offline = true;
  EXPECT_EQ(locate().filename(), commit);
  for (const std::string& revision : {std::string("main"), kCommit}) {
    options.revision = revision;
    EXPECT_EQ(locate().filename(), kCommit);
  }
  options.revision = "../../elsewhere";
  EXPECT_THAT([&] { locate(); }, ThrowsMessage<std::runtime_error>(HasSubstr("--revision")));
}

TEST_F(Hub, AnHttpErrorIsModelUnavailableUnlessCached) {
  status = 403;
  EXPECT_THAT([&] { locate(); }, ThrowsMessage<ModelUnavailable>(
                                     AllOf(HasSubstr("403: Access is restricted"), HasSubstr("HF_TOKEN"))));
  status = 200;
  const fs::path folder = locate();
  status = 503;
  EXPECT_EQ(locate(), folder);
}

TEST_F(Hub, OfflineModeAndLocalFoldersSendNoRequests) {
  EXPECT_EQ(locate_model(cache.path(), options), cache.path());
  EXPECT_THAT([&] { locate_model("./no/such/folder", options); },
              ThrowsMessage<std::runtime_error>(HasSubstr("neither a folder")));
  options.offline = true;
  EXPECT_THROW(locate(), ModelUnavailable);
  EXPECT_TRUE(hub.requests().empty());
}

TEST_F(Hub, RejectsInvalidRepositoryIds) {
  options.offline = true;
  for (const std::string& id : std::vector<std::string>{"org/-model", "org/model.", "org/model.git", "a/b/c",
                                                        "a--b", "org/", "org/" + std::string(97, 'm')}) {
    EXPECT_THAT([&] { locate_model(id, options); },
                ThrowsMessage<std::runtime_error>(HasSubstr("neither a folder")));
  }
  EXPECT_THROW(locate_model("_org/m-1.5_" + std::string(90, 'm'), options), ModelUnavailable);
}

TEST_F(Hub, HonoursRetryAfterAndRateLimitHeaders) {
  interpose(kListing, {http_answer(429, "", "RateLimit: \"api\"; r=0; t=55\r\nRetry-After: 1\r\n")});
  interpose(kConfigHead, {http_answer(503, "", "Retry-After: 20\r\n"), http_answer(408, "")});
  interpose(kWeightsGet,
            {http_answer(429, "", "RateLimit: \"resolvers\";r=7;t=55\r\n"), "", http_answer(502, "")});
  EXPECT_EQ(checkpoint::read_text(locate() / "model.safetensors"), kWeights);
  EXPECT_THAT(pauses, ElementsAre(56, 21, 2, 1, 2, 4));
}

TEST_F(Hub, ReportsTheLastResponseWhenRetriesRunOut) {
  interpose(kWeightsGet, std::vector(6, http_answer(503, "")));
  expect_refusal(HasSubstr("model.safetensors of org/model (HTTP 503)"));
  EXPECT_THAT(pauses, ElementsAre(1, 2, 4, 8, 8));
  interpose(kWeightsGet, {http_answer(429, "", "Retry-After: 3600\r\n")});
  expect_refusal(HasSubstr("try again in 3600 seconds"));
  EXPECT_EQ(pauses.size(), 5);
}

TEST_F(Hub, DoesNotRetryWhenACopyIsCached) {
  const fs::path folder = locate();
  interpose(kListing, {http_answer(429, "", "Retry-After: 20\r\n")});
  EXPECT_EQ(locate(), folder);
  EXPECT_TRUE(pauses.empty());
}

TEST_F(Hub, EachErrorCodeHasItsRemedy) {
  const auto refuse = [&](int code, const std::string& header) {
    interpose(kConfigHead, {http_answer(code, "", header + "\r\n")});
  };
  refuse(403, "X-Error-Code: GatedRepo");
  expect_refusal(HasSubstr("accept the model's terms at " + hub.url() + "/org/model"));
  refuse(404, "X-Error-Code: EntryNotFound");
  expect_refusal(AllOf(HasSubstr("config.json"), HasSubstr("lacks that file")));
  refuse(401, "X-Error-Message: Invalid credentials in Authorization header");
  expect_refusal(HasSubstr("has expired"));
  locate();
  interpose(kListing, {http_answer(404, "", "X-Error-Code: RevisionNotFound\r\n")});
  expect_refusal(HasSubstr("check --revision main"));
}

TEST_F(Hub, MessagesLeaveOutTheEndpointsPassword) {
  options.endpoint = "http://user:password@" + hub.url().substr(7);
  interpose(kListing, {http_answer(200, "<html>")});
  expect_refusal(testing::StartsWith(hub.url() + " did not answer like"));
}

TEST_F(Hub, FollowsRedirectsWithoutLeakingTheToken) {
  interpose(kConfigHead, {http_answer(307, "", "Location: ../../../../small/config.json\r\n")});
  interpose(kWeightsHead, {http_answer(302, "",
                                       "Location: " + storage.url().substr(5) + "/blob\r\nX-Linked-ETag: \"" +
                                           kWeightsSum + "\"\r\n")});
  interpose("HEAD /blob", {http_answer(200, kWeights, "ETag: \"" + std::string(64, 'e') + "\"\r\n")});
  EXPECT_EQ(fs::read_symlink(locate() / "model.safetensors").filename(), kWeightsSum);
  for (const MockRequest& request : hub.requests())
    EXPECT_EQ(request.header("Authorization"), "Bearer secret");
  ASSERT_EQ(storage.requests().size(), 2);
  for (const MockRequest& request : storage.requests()) EXPECT_EQ(request.header("Authorization"), "");
}

TEST_F(Hub, RefusesEndlessRedirectsAndAnETagThatIsNoFileName) {
  interpose(kConfigHead, std::vector(11, http_answer(307, "", "Location: config.json\r\n")));
  expect_refusal(HasSubstr("redirects config.json to no file"));
  for (const std::string& etag :
       {std::string("../../out"), kWeightsSum + ".incomplete", std::string(300, 'e')}) {
    interpose(kConfigHead, {http_answer(200, "{}", "ETag: \"" + etag + "\"\r\n")});
    expect_refusal(HasSubstr("no usable ETag for config.json"));
  }
}

TEST_F(Hub, VerifiesSmallFilesByGitBlobHashOrSha1) {
  const auto describe = [&](const std::string& etag) {
    fs::remove_all(root());
    interpose(kConfigHead, {http_answer(200, "{}", "ETag: \"" + etag + "\"\r\n")});
  };
  // By git hash-object, and by sha1sum.
  for (const char* etag :
       {"9e26dfeeb6e641a33dae4961196235bdb965b21b", "bf21a9e8fbc5a3846fb05b4fa0859e0917b2202f"}) {
    files["config.json"] = "{}";
    describe(etag);
    EXPECT_EQ(checkpoint::read_text(locate() / "config.json"), "{}");
    files["config.json"] = "[]";
    describe(etag);
    expect_refusal(HasSubstr("config.json arrived damaged (its SHA-1 is wrong)"));
  }
}

TEST_F(Hub, FetchesAFileOfUnknownSizeFromItsStart) {
  leave_partial("www");
  interpose(kWeightsHead, {"HTTP/1.1 200 X\r\nETag: \"" + kWeightsSum + "\"\r\n\r\n"});
  interpose(kWeightsGet, {http_answer(200, kWeights).substr(0, 500)});
  EXPECT_EQ(checkpoint::read_text(locate() / "model.safetensors"), kWeights);
  for (const MockRequest& request : storage.requests()) EXPECT_EQ(request.header("Range"), "");
}

TEST_F(Hub, DeletingATruncatedFileFetchesItAgain) {
  const fs::path file = locate() / "model.safetensors";
  fs::resize_file(file, 10);
  fs::remove(file);
  EXPECT_EQ(checkpoint::read_text(locate() / "model.safetensors"), kWeights);
}

TEST_F(Hub, ConcurrentDownloadsFetchEachFileOnce) {
  for (const bool symlinks : {true, false}) {
    fs::remove_all(root());
    options.symlinks = symlinks;
    const size_t fetched = storage.requests().size();
    std::vector<std::future<fs::path>> folders(4);
    for (auto& folder : folders) folder = std::async(std::launch::async, [&] { return locate(); });
    for (auto& folder : folders) {
      const fs::path file = folder.get() / "model.safetensors";
      EXPECT_EQ(checkpoint::read_text(file), kWeights);
      EXPECT_EQ(fs::is_symlink(file), symlinks);
    }
    EXPECT_EQ(storage.requests().size(), fetched + 1);
  }
}

TEST_F(Hub, FetchesEveryQuantizationConfig) {
  const std::vector<std::string> names = {"hf_quant_config.json", "quantize_config.json",
                                          "quant_config.json"};
  for (const std::string& name : names) files[name] = "{}";
  const fs::path folder = locate();
  for (const std::string& name : names) EXPECT_EQ(checkpoint::read_text(folder / name), "{}");
}

TEST_F(Hub, ExpandsTheHomeFolderInTheCachesPath) {
  const ScopedVariables variables({{"HOME", cache.path()}});
  options.cache = "~";
  EXPECT_EQ(locate(), root() / "snapshots" / kCommit);
}

TEST_F(Hub, ReadsTheEnvironmentAsHuggingfaceHubDoes) {
  const auto read = [&](std::map<std::string, std::string> values) {
    values.insert({{"HF_HOME", cache.path()}, {"HF_ENDPOINT", hub.url()}});
    for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN",
                             "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_SYMLINKS"})
      values.emplace(name, "");
    const ScopedVariables variables(values);
    return HubOptions::from_environment();
  };
  std::ofstream(cache.path() / "token") << "\xEF\xBB\xBFsaved\r\n";
  const HubOptions found = read({{"HF_HUB_OFFLINE", "True"}});
  EXPECT_EQ(found.cache, cache.path() / "hub");
  EXPECT_EQ(found.endpoint, hub.url());
  EXPECT_EQ(found.token, "saved");
  EXPECT_TRUE(found.offline);
  EXPECT_TRUE(found.symlinks);
  EXPECT_EQ(read({{"HF_TOKEN", "given"}}).token, "given");
  EXPECT_FALSE(read({{"HF_HUB_OFFLINE", "0"}}).offline);
  EXPECT_EQ(read({{"HF_TOKEN", "given"}, {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"}}).token, "");
  EXPECT_FALSE(read({{"HF_HUB_DISABLE_SYMLINKS", "yes"}}).symlinks);
  EXPECT_EQ(read({{"HF_HUB_ETAG_TIMEOUT", "7"}}).metadata_timeout_seconds, 7);
  EXPECT_EQ(read({{"HF_HUB_CACHE", "/$DISK/${DISK}2/$NO_SUCH_NAME/${DISK/$"}, {"DISK", "ssd"}}).cache,
            "/ssd/ssd2/$NO_SUCH_NAME/${DISK/$");
}

}  // namespace
}  // namespace sluice::hub
