#include <gmock/gmock.h>
#include <sys/stat.h>

#include <fstream>
#include <random>

#include "checkpoint/checkpoint.h"
#include "support/temporary_folder.h"

namespace sluice::checkpoint {
namespace {

using testing::HasSubstr;

std::string safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string one_tensor(const std::string& name,
                       const std::string& fields = R"("dtype":"BF16","shape":[2,2],"data_offsets":[0,8])") {
  return safetensors(R"({"__metadata__":{"format":"pt"},")" + name + "\":{" + fields + "}}  ", "abcdefgh");
}

class Safetensors : public testing::Test {
 protected:
  void write(const std::string& name, const std::string& bytes) {
    std::ofstream(folder.path() / name) << bytes;
  }

  std::string refusal() {
    try {
      open_weights(folder.path());
    } catch (const std::runtime_error& error) {
      EXPECT_THAT(error.what(), testing::Not(HasSubstr("\n")));
      return error.what();
    }
    return "accepted";
  }

  std::string refusal_of(const std::string& bytes) {
    write("model.safetensors", bytes);
    return refusal();
  }

  TemporaryFolder folder;
};

TEST_F(Safetensors, ReadsShardsThroughAnIndexWithAByteOrderMark) {
  write("a.safetensors", one_tensor("x"));
  write("b.safetensors", safetensors(R"({"y":{"dtype":"F32","shape":[],"data_offsets":[4,8]},
                        "none":{"dtype":"F32","shape":[0,9],"data_offsets":[4,4]},
                        "z":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}})",
                                     "abcdefgh"));
  write("consolidated.safetensors", one_tensor("x"));
  write("model.safetensors.index.json",
        "\xEF\xBB\xBF{\"weight_map\":\r\n{\"x\":\"a.safetensors\",\"y\":\"b.safetensors\"}}\r\n");
  const Tensors tensors = open_weights(folder.path());
  ASSERT_EQ(tensors.size(), 4);
  EXPECT_EQ(tensors.at("x").dtype, DType::kBF16);
  EXPECT_THAT(tensors.at("x").shape, testing::ElementsAre(2, 2));
  const Tensor& y = tensors.at("y");
  y.storage->release(y.data, y.bytes());
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(y.data), y.bytes()), "efgh");
}

TEST_F(Safetensors, NamesWhatIsWrongWithAFile) {
  const std::string good = one_tensor("x");
  for (size_t length = 0; length < good.size(); ++length)
    EXPECT_THAT(refusal_of(good.substr(0, length)), HasSubstr("truncated"));
  EXPECT_THAT(refusal_of("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(refusal_of("<!DOCTYPE html><html>"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(refusal_of(one_tensor("x", R"("dtype":"F32","shape":[3],"data_offsets":[0,8])")),
              HasSubstr("shape [3]"));
  EXPECT_THAT(refusal_of(one_tensor("x", R"("dtype":"C64","shape":[1],"data_offsets":[0,8])")),
              HasSubstr("C64"));
  EXPECT_THAT(refusal_of(one_tensor("x\\n", R"("dtype":"U8","shape":[-8],"data_offsets":[8,0])")),
              HasSubstr("malformed"));
  EXPECT_THAT(
      refusal_of(one_tensor("x", R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])")),
      HasSubstr("does not fit"));
}

TEST_F(Safetensors, TensorsMustFillTheFile) {
  const auto pair = [](const std::string& second, const std::string& offsets, size_t bytes) {
    return safetensors(R"({"x":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},")" + second +
                           R"(":{"dtype":"U8","shape":[4],"data_offsets":)" + offsets + "}}",
                       std::string(bytes, 'a'));
  };
  EXPECT_EQ(refusal_of(pair("y", "[4,8]", 8)), "accepted");
  EXPECT_THAT(refusal_of(pair("y", "[2,6]", 6)), HasSubstr(R"("y" at 2, but what comes before ends at 4)"));
  EXPECT_THAT(refusal_of(pair("y", "[5,9]", 9)), HasSubstr(R"("y" at 5, but what comes before ends at 4)"));
  EXPECT_THAT(refusal_of(pair("x", "[4,8]", 8)), HasSubstr(R"("x" at 4, but what comes before ends at 0)"));
  EXPECT_THAT(refusal_of(pair("y", "[4,8]", 11)), HasSubstr("3 bytes after its last tensor"));
  EXPECT_THAT(refusal_of(pair("y\\n", "[4,8]", 8)), HasSubstr("control character"));
}

TEST_F(Safetensors, TheIndexChoosesBetweenTwoCopiesOfATensor) {
  write("a.safetensors", one_tensor("x"));
  write("b.safetensors", one_tensor("x"));
  for (const std::string index :
       {R"("x":"a.safetensors","y":"b.safetensors")", R"("x":"b.safetensors","y":"a.safetensors",)"}) {
    write("model.safetensors.index.json", R"({"weight_map":{)" + index + "}}");
    EXPECT_EQ(file_of(open_weights(folder.path()).at("x")).filename(), index.substr(5, 13));
  }
}

TEST_F(Safetensors, APipeOrFolderInPlaceOfAFileIsNamed) {
  const std::filesystem::path file = folder.path() / "model.safetensors";
  ASSERT_EQ(::mkfifo(file.c_str(), 0600), 0);
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors is a pipe"));
  std::filesystem::remove(file);
  std::filesystem::create_directory(file);
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors: Is a directory"));
}

TEST_F(Safetensors, NamesWhatIsWrongWithAFolder) {
  EXPECT_THAT(refusal(), HasSubstr("no *.safetensors"));
  write("pytorch_model.bin", "pickle");
  EXPECT_THAT(refusal(), HasSubstr("convert them"));
  write("a.safetensors", one_tensor("x"));
  write("._a.safetensors", "from macOS");
  EXPECT_EQ(refusal(), "accepted");
  write("B.SAFETENSORS", one_tensor("x"));
  EXPECT_THAT(refusal(), HasSubstr("repeats the tensor x"));
  write("model.safetensors.index.json", R"({"weight_map":{"x":"c.safetensors"}})");
  EXPECT_THAT(refusal(), HasSubstr("c.safetensors is missing"));
  write("model.safetensors.index.json", R"({"weight_map":{"x":"../a.safetensors"}})");
  EXPECT_THAT(refusal(), HasSubstr("no file of its folder"));
}

TEST_F(Safetensors, NoCorruptByteCausesAnOutOfBoundsRead) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 500; ++round) {
    std::string bytes = one_tensor("x");
    bytes[random() % bytes.size()] = "0189-,[]\"\xff"[random() % 10];
    if (refusal_of(bytes) != "accepted") continue;
    ++accepted;
    for (const auto& [name, tensor] : open_weights(folder.path())) {
      EXPECT_THAT(bytes, HasSubstr(std::string(reinterpret_cast<const char*>(tensor.data), tensor.bytes())));
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST_F(Safetensors, TheFingerprintCoversConfigAndWeights) {
  write("model.safetensors", one_tensor("x"));
  const std::string first = fingerprint(folder.path());
  EXPECT_EQ(fingerprint(folder.path()), first);
  write("config.json", "{}");
  const std::string second = fingerprint(folder.path());
  EXPECT_NE(second, first);
  write("model.safetensors", one_tensor("longer"));
  EXPECT_NE(fingerprint(folder.path()), second);
}

TEST_F(Safetensors, RejectsAConfigInUtf16) {
  EXPECT_EQ(read_text(folder.path() / "config.json"), std::nullopt);
  write("config.json", "\xFF\xFE{");
  EXPECT_THAT([&] { read_text(folder.path() / "config.json"); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("UTF-16")));
}

}  // namespace
}  // namespace sluice::checkpoint
