#include "checkpoint/gguf.h"

#include <gmock/gmock.h>

#include "checkpoint/gguf_tokenizer.h"
#include "support/gguf_writer.h"
#include "support/temporary_folder.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

std::string array_start(uint32_t type, uint64_t length) { return raw_bytes(type) + raw_bytes(length); }

class Gguf : public testing::Test {
 protected:
  fs::path write(const std::string& bytes, const std::string& name = "model.gguf") {
    return write_file(folder.path() / name, bytes);
  }

  void expect_refusal(const std::string& bytes, const std::string& cause) {
    EXPECT_THAT([&] { GgufFile(write(bytes)).name(); }, ThrowsMessage<std::runtime_error>(HasSubstr(cause)));
  }

  static GgufWriter sample() {
    GgufWriter writer;
    writer.number("count", 7).text("name", "tiny").numbers("list", {1, -2}).texts("words", {"a", ""});
    return writer.tensor("weights", {2, 32}, GgufWriter::kQ8, std::string(68, 'q'));
  }

  static GgufWriter vocabulary(const std::string& pre_tokenizer) {
    GgufWriter writer;
    writer.text("tokenizer.ggml.model", "gpt2").text("tokenizer.ggml.pre", pre_tokenizer);
    writer.texts("tokenizer.ggml.tokens", {"a", "b", "ab", "</s>", "<|im_end|>", "<think>", "[PAD6]"});
    writer.numbers("tokenizer.ggml.token_type", {1, 1, 1, 3, 3, 4, 5})
        .texts("tokenizer.ggml.merges", {"a b"});
    return writer.number("tokenizer.ggml.eos_token_id", 3).number("tokenizer.ggml.bos_token_id", 99);
  }

  TemporaryFolder folder;
};

TEST_F(Gguf, ReadsValuesAndTensors) {
  const GgufFile file(write(sample().bytes()));
  EXPECT_EQ(file.number("count", 0), 7);
  EXPECT_EQ(file.number("absent", 3), 3);
  EXPECT_EQ(file.text("name", ""), "tiny");
  EXPECT_THAT(file.at("list").numbers(), ElementsAre(1, -2));
  EXPECT_THAT(file.at("words").texts(), ElementsAre("a", ""));
  EXPECT_THAT([&] { file.at("name").number(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("name must be a number")));
  const GgufTensor& tensor = file.tensors().at("weights");
  EXPECT_EQ(tensor.type.name, "Q8_0");
  EXPECT_THAT(tensor.shape, ElementsAre(2, 32));
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(tensor.data), 68), std::string(68, 'q'));
}

TEST_F(Gguf, RefusesEveryTruncation) {
  const std::string whole = sample().bytes();
  for (size_t size = 4; size < whole.size(); ++size) expect_refusal(whole.substr(0, size), "is truncated");
}

TEST_F(Gguf, NamesWhatIsWrong) {
  expect_refusal("", "is not a GGUF file");
  expect_refusal("version https://git-lfs.github.com/spec/v1", "git lfs pull");
  expect_refusal("GGUF" + raw_bytes<uint32_t>(1), "GGUF version 1");
  expect_refusal("GGUF" + raw_bytes<uint32_t>(3U << 24), "big-endian");
  expect_refusal("GGUF" + raw_bytes<uint32_t>(3) + raw_bytes<uint64_t>(1ULL << 40),
                 "claims 1099511627776 tensors");
  expect_refusal(sample().number("count", 1).bytes(), "repeats count");
  expect_refusal(sample().number("general.alignment", 0).bytes(), "power of two");
  expect_refusal(sample().number("two\nlines", 0).bytes(), "is not text");
  expect_refusal(sample().tensor("weights", {1}, GgufWriter::kF32, "1234").bytes(), "repeats tensor weights");
  expect_refusal(sample().tensor("t", {33}, GgufWriter::kQ8, "").bytes(), "not whole Q8_0 blocks");
  expect_refusal(sample().tensor("t", {1 << 30, 1 << 30, 1 << 4}, GgufWriter::kF32, "").bytes(),
                 "a dimension of");
  expect_refusal(sample().tensor("t", {32}, 200, "").bytes(), "unknown type 200");
  expect_refusal(sample().number("split.count", 2).bytes(), "one part of a split model");
  expect_refusal(sample().number("split.tensors.count", 2).bytes(),
                 "split.tensors.count is not the 1 tensors");
  expect_refusal(sample().add("on", 7, "\2").bytes(), "on is a flag that is neither 0 nor 1");
  expect_refusal(sample().add("odd", 9, array_start(13, 0)).bytes(), "odd has the unknown type 13");
  expect_refusal(sample().add("general.alignment", 6, raw_bytes(32.5F)).bytes(), "power of two");
  expect_refusal(sample().tensor("t", {1}, GgufWriter::kF32, "1234", 68).bytes(),
                 "t has the offset 68, which is no multiple of 32");
  expect_refusal(sample().tensor("t", {1}, GgufWriter::kF32, "1234", 64).bytes(), "weights and t overlap");
  expect_refusal(sample().tensor("t", {16}, GgufWriter::kF32, "", -32).bytes(), "ends before tensor t");
  std::string deep;
  for (int level = 0; level < 100'000; ++level) deep += array_start(9, 1);
  expect_refusal(sample().add("deep", 9, deep).bytes(), "deep nests arrays too deeply");
}

TEST_F(Gguf, ReadsNestedArraysLongKeysAndScalars) {
  const std::string nested = array_start(9, 2) + array_start(0, 3) + "abc" + array_start(8, 0);
  const std::string longest_key(65535, 'k');
  GgufWriter writer = sample().add("nested", 9, nested).number(longest_key, 5);
  const GgufFile file(write(writer.tensor("scalar", {}, GgufWriter::kF32, "1234").bytes()));
  EXPECT_TRUE(file.at("nested").is_nested());
  EXPECT_EQ(file.number(longest_key, 0), 5);
  EXPECT_THAT(file.tensors().at("scalar").shape, ElementsAre(1));
}

TEST_F(Gguf, RejectsSwappedParts) {
  write(GgufWriter().number("split.no", 1).bytes(), "m-00001-of-00002.gguf");
  const fs::path second = write(sample().number("split.no", 0).bytes(), "m-00002-of-00002.gguf");
  EXPECT_THAT([&] { GgufFile(second).name(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("m-00002-of-00002.gguf: split.no is not the 1")));
}

TEST_F(Gguf, JoinsTheParts) {
  const fs::path first = write(sample().number("split.count", 2).bytes(), "m-00001-of-00002.gguf");
  EXPECT_THAT([&] { GgufFile(first).name(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("m-00002-of-00002.gguf is missing")));
  const fs::path second =
      write(GgufWriter().tensor("more", {1}, GgufWriter::kF32, "1234").bytes(), "m-00002-of-00002.gguf");
  const GgufFile file(second);
  EXPECT_EQ(file.number("count", 0), 7);
  EXPECT_EQ(file.tensors().size(), 2);
}

TEST_F(Gguf, ConvertsTheTokenizerTemplatesAndSamplingDefaults) {
  GgufWriter writer = vocabulary("qwen2");
  writer.text("tokenizer.chat_template", "plain").text("tokenizer.chat_template.tool_use", "tools");
  const GgufText text = read_gguf_text(write(writer.number("general.sampling.top_k", 20).bytes()));
  EXPECT_EQ(text.chat_template, "plain");
  EXPECT_EQ(text.tool_template, "tools");
  EXPECT_THAT(text.special_tokens, ElementsAre(testing::Pair("eos_token", "</s>")));
  EXPECT_THAT(text.stop_tokens, ElementsAre(3, 4));
  EXPECT_EQ(text.generation_config, R"({"top_k":20})");
  EXPECT_THAT(text.tokenizer_json,
              AllOf(HasSubstr(R"("content":"</s>","special":true)"),
                    HasSubstr(R"("content":"<think>","special":false)"), Not(HasSubstr("PAD"))));
}

TEST_F(Gguf, RejectsAnUnknownPreTokenizer) {
  EXPECT_THAT(
      [&] { read_gguf_text(write(vocabulary("novel").bytes())); },
      ThrowsMessage<std::runtime_error>(AllOf(HasSubstr(R"(pre is "novel")"), HasSubstr("--tokenizer"))));
}

}  // namespace
}  // namespace sluice::checkpoint
