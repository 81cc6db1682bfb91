// The hub client against a mock that, like the real hub, redirects large files to another host.
#include "checkpoint/hub.h"

#include <gmock/gmock.h>

#include <fstream>
#include <map>

#include "checkpoint/checkpoint.h"
#include "support/mock_server.h"
#include "support/temporary_folder.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kCommit(40, 'a');
const std::string kWeights(1000, 'w');
const std::string kWeightsSum = "04ffd92aef8aafe6f4f8388bc9f7c5b0d39eae37128b1ca693647b8569f8e629";

class Hub : public testing::Test {
 protected:
  std::string answer(const MockRequest& request) {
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
    const std::string range = honours_ranges ? request.header("Range") : "";
    const std::string rest = stored.substr(range.empty() ? 0 : std::stoul(range.substr(6)));
    const std::string whole = http_answer(range.empty() ? 200 : 206, rest);
    return whole.substr(0, whole.size() - rest.size() + bytes_per_connection);
  }

  fs::path locate() { return locate_model("org/model", options); }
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
  TemporaryFolder cache;
  MockServer storage{[this](const MockRequest& request) { return serve_weights(request); }};
  MockServer hub{[this](const MockRequest& request) { return answer(request); }};
  HubOptions options{.endpoint = hub.url() + "/", .cache = cache.path(), .token = "secret"};
};

TEST_F(Hub, FillsTheStandardLayoutWithWhatServingNeeds) {
  std::vector<std::string> finished;
  options.on_progress = [&](const DownloadProgress& progress) {
    if (progress.done == progress.total) finished.push_back(progress.file);
  };
  const fs::path folder = locate();
  EXPECT_EQ(folder, root() / "snapshots" / kCommit);
  EXPECT_EQ(read_text(root() / "refs/main"), kCommit);
  EXPECT_EQ(fs::read_symlink(folder / "model.safetensors"), "../../blobs/" + kWeightsSum);
  EXPECT_EQ(read_text(folder / "model.safetensors"), kWeights);
  EXPECT_EQ(read_text(folder / "config.json"), "{}");
  EXPECT_THAT(finished, testing::ElementsAre("chat_template.jinja", "config.json", "model.safetensors"));

  for (const MockRequest& request : hub.requests())
    EXPECT_EQ(request.header("Authorization"), "Bearer secret");
  EXPECT_EQ(storage.requests().at(0).header("Authorization"), "");
  const size_t asked = hub.requests().size();
  EXPECT_EQ(locate(), folder);
  EXPECT_EQ(hub.requests().size(), asked + 1);
}

TEST_F(Hub, ResumesAfterACrashAndAfterBrokenConnections) {
  leave_partial(kWeights.substr(0, 400));
  bytes_per_connection = 300;
  EXPECT_EQ(read_text(locate() / "model.safetensors"), kWeights);
  ASSERT_EQ(storage.requests().size(), 2);
  EXPECT_EQ(storage.requests()[0].header("Range"), "bytes=400-");
  EXPECT_EQ(storage.requests()[1].header("Range"), "bytes=700-");
}

TEST_F(Hub, StartsAgainWhereRangesAreIgnored) {
  leave_partial("www");
  honours_ranges = false;
  EXPECT_EQ(read_text(locate() / "model.safetensors"), kWeights);
  EXPECT_EQ(storage.requests().size(), 1);
}

TEST_F(Hub, NeverKeepsDamagedWeights) {
  stored[500] = 'x';
  EXPECT_THAT([&] { locate(); }, ThrowsMessage<std::runtime_error>(HasSubstr("SHA-256")));
  EXPECT_FALSE(fs::exists(root() / "blobs" / kWeightsSum));
  stored = kWeights;
  leave_partial("damaged");
  EXPECT_EQ(read_text(locate() / "model.safetensors"), kWeights);
}

TEST_F(Hub, FetchesTheShardsThatTheIndexNames) {
  files.erase("model.safetensors");
  files.insert({{"model.safetensors.index.json", R"({"weight_map":{"x":"a.safetensors"}})"},
                {"a.safetensors", kWeights},
                {"consolidated.safetensors", "huge"}});
  EXPECT_TRUE(fs::exists(locate() / "a.safetensors"));
  EXPECT_FALSE(fs::exists(locate() / "consolidated.safetensors"));
}

TEST_F(Hub, FetchesChosenFilesOrSettingsAlone) {
  const auto choose = [](const std::string& name) {
    return [name](const auto&) { return std::vector{name}; };
  };
  const fs::path folder = fetch_files("org/model", choose("original/model.safetensors"), options);
  EXPECT_EQ(read_text(folder / "original/model.safetensors"), "huge");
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

TEST_F(Hub, ARefusalIsItsOwnErrorUnlessACopyIsCached) {
  status = 403;
  EXPECT_THAT([&] { locate(); }, ThrowsMessage<ModelUnavailable>(testing::AllOf(
                                     HasSubstr("403: Access is restricted"), HasSubstr("HF_TOKEN"))));
  status = 200;
  const fs::path folder = locate();
  status = 503;
  EXPECT_EQ(locate(), folder);
}

TEST_F(Hub, OfflineAndFoldersAskNothing) {
  EXPECT_EQ(locate_model(cache.path(), options), cache.path());
  EXPECT_THAT([&] { locate_model("./no/such/folder", options); },
              ThrowsMessage<std::runtime_error>(HasSubstr("neither a folder")));
  options.offline = true;
  EXPECT_THROW(locate(), ModelUnavailable);
  EXPECT_TRUE(hub.requests().empty());
}

TEST_F(Hub, ReadsTheEnvironmentAsHuggingfaceHubDoes) {
  for (const char* name :
       {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"})
    ::unsetenv(name);
  ::setenv("HF_HOME", cache.path().c_str(), 1);
  ::setenv("HF_ENDPOINT", hub.url().c_str(), 1);
  ::setenv("HF_HUB_OFFLINE", "True", 1);
  std::ofstream(cache.path() / "token") << "\xEF\xBB\xBFsaved\r\n";
  const HubOptions found = HubOptions::from_environment();
  EXPECT_EQ(found.cache, cache.path() / "hub");
  EXPECT_EQ(found.endpoint, hub.url());
  EXPECT_EQ(found.token, "saved");
  EXPECT_TRUE(found.offline);
  ::setenv("HF_TOKEN", "given", 1);
  ::setenv("HF_HUB_OFFLINE", "0", 1);
  EXPECT_EQ(HubOptions::from_environment().token, "given");
  EXPECT_FALSE(HubOptions::from_environment().offline);
}

}  // namespace
}  // namespace sluice::checkpoint
