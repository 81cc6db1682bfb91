#include "hub/gguf_source.h"

#include <gmock/gmock.h>

#include "checkpoint/gguf.h"
#include "scoped_variables.h"
#include "support/gguf_writer.h"
#include "support/mock_server.h"
#include "support/temporary_folder.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;
using checkpoint::GgufFile;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

class GgufSource : public testing::Test {
 protected:
  fs::path write(const std::string& bytes, const std::string& name = "model.gguf") {
    return write_file(folder.path() / name, bytes);
  }

  static GgufWriter sample() { return GgufWriter().number("count", 7); }

  TemporaryFolder folder;
};

TEST_F(GgufSource, FindsAFileUnderTheHomeFolder) {
  const ScopedVariables variables({{"HOME", folder.path()}});
  const fs::path file = write("");
  EXPECT_TRUE(is_gguf("~"));
  EXPECT_EQ(locate_gguf("~/model.gguf", {.offline = true}), file);
}

TEST_F(GgufSource, TheFingerprintCoversEveryPart) {
  const fs::path first = write(sample().number("split.count", 2).bytes(), "m-00001-of-00002.gguf");
  write(GgufWriter().tensor("more", {1}, GgufWriter::kF32, "1234").bytes(), "m-00002-of-00002.gguf");
  const std::string fingerprint = gguf_fingerprint(first);
  write(GgufWriter().bytes(), "m-00002-of-00002.gguf");
  EXPECT_NE(gguf_fingerprint(first), fingerprint);
}

TEST(ChooseGguf, MatchesAQuantizationByName) {
  const std::vector<std::string> listed = {"README.md",
                                           "mmproj-F16.gguf",
                                           "m-BF16.gguf",
                                           "m.f16.GGUF",
                                           "m-Q4_K_M.gguf",
                                           "m-UD-Q4_K_M.gguf",
                                           "m-UD-Q4_K_XL.gguf",
                                           "m-IQ4_NL.gguf",
                                           "Q8_0/m-Q8_0-00002-of-00002.gguf",
                                           "Q8_0/m-Q8_0-00001-of-00002.gguf"};
  const auto choose = [&](const std::string& quantization) {
    return choose_gguf(listed, quantization, "org/m");
  };
  EXPECT_THAT(choose("F16"), ElementsAre("m.f16.GGUF"));
  EXPECT_THAT(choose("q4_k_m"), ElementsAre("m-Q4_K_M.gguf"));
  EXPECT_THAT(choose(""), ElementsAre("m-Q4_K_M.gguf"));
  EXPECT_THAT(choose("UD-Q4_K_M"), ElementsAre("m-UD-Q4_K_M.gguf"));
  EXPECT_THAT(choose("Q4_K_XL"), ElementsAre("m-UD-Q4_K_XL.gguf"));
  EXPECT_THAT(choose("Q8_0"),
              ElementsAre("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"));
  for (const std::string absent : {"Q4_K", "Q4_NL"}) {
    EXPECT_THAT([&] { choose(absent); },
                ThrowsMessage<ModelUnavailable>(AllOf(HasSubstr("no " + absent), HasSubstr("m-BF16.gguf"))));
  }
  EXPECT_THAT(choose_gguf({"only.gguf", "mmproj.gguf"}, "", "org/m"), ElementsAre("only.gguf"));
}

TEST_F(GgufSource, TellsGgufFromOtherModels) {
  for (const char* model : {"org/m:Q8_0", "org/m-GGUF", "org/m/file.gguf", "absent.GGUF"})
    EXPECT_TRUE(is_gguf(model));
  EXPECT_FALSE(is_gguf("org/m"));
  EXPECT_FALSE(is_gguf(folder.path()));
  write("");
  EXPECT_TRUE(is_gguf(folder.path()));
  write("{}", "config.json");
  EXPECT_FALSE(is_gguf(folder.path()));
}

TEST_F(GgufSource, DownloadsOnlyTheChosenPartsAndFindsThemOffline) {
  const std::string commit(40, 'c');
  const MockServer hub([&](const MockRequest& request) {
    if (request.path.starts_with("/api/")) {
      return http_answer(200, R"({"sha":")" + commit + R"(","siblings":[{"rfilename":"m-Q4_K_M.gguf"},
          {"rfilename":"Q8/m-Q8_0-00001-of-00002.gguf"},{"rfilename":"Q8/m-Q8_0-00002-of-00002.gguf"}]})");
    }
    const std::string bytes =
        request.path.ends_with("00002-of-00002.gguf") ? GgufWriter().bytes() : sample().bytes();
    return http_answer(200, bytes, "ETag: \"" + std::to_string(bytes.size()) + "\"\r\n");
  });
  HubOptions options{.endpoint = hub.url(), .cache = folder.path()};
  const fs::path file = locate_gguf("org/m:q8_0", options);
  EXPECT_EQ(GgufFile(file).number("count", 0), 7);
  for (const MockRequest& request : hub.requests()) EXPECT_THAT(request.path, Not(HasSubstr("Q4_K_M")));
  EXPECT_EQ(locate_gguf("org/m/m-Q4_K_M.gguf", options).filename(), "m-Q4_K_M.gguf");
  options.offline = true;
  EXPECT_EQ(locate_gguf("org/m:Q8_0", options), file);
  EXPECT_THAT([&] { locate_gguf("./absent.gguf", options); },
              ThrowsMessage<ModelUnavailable>(HasSubstr("no file ./absent.gguf")));
}

}  // namespace
}  // namespace sluice::hub
