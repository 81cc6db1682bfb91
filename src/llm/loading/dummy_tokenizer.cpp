#include "llm/loading/dummy_tokenizer.h"

#include <fmt/core.h>

#include "base/log.h"
#include "models/folder.h"

namespace sluice::llm {
namespace {

constexpr int kBytes = 256;
constexpr int kMaxVocabulary = 1 << 22;

std::string tokenizer_json(int size) {
  std::string vocabulary;
  // GPT-2's alphabet: a byte that is not printable has a letter from U+0100 on. The space's is U+0120.
  char32_t stand_in = 0x100;
  for (char32_t byte = 0; byte < kBytes; ++byte) {
    const bool is_printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    vocabulary += fmt::format(R"({}"\u{:04x}":{})", byte > 0 ? "," : "",
                              uint32_t{is_printable ? byte : stand_in++}, uint32_t{byte});
  }
  for (int id = kBytes; id < size; ++id) vocabulary += fmt::format(R"(,"\u0120t{0}":{0})", id);
  return fmt::format(
      R"({{"pre_tokenizer":{0},"decoder":{0},"model":{{"type":"BPE","vocab":{{{1}}},"merges":[]}}}})",
      R"({"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false})", vocabulary);
}

}  // namespace

chat::Assets dummy_assets(const std::filesystem::path& folder) {
  log::warning(
      "the model has no tokenizer, so each byte of a prompt is one token; --tokenizer names a real one");
  const models::Config config = models::read_folder_config(folder, {}).text;
  return {.tokenizer_json = tokenizer_json(
              config.has("vocab_size") ? config.integer("vocab_size", kBytes, kMaxVocabulary) : kBytes),
          .chat_template =
              "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
              "{% if add_generation_prompt %}assistant:{% endif %}"};
}

}  // namespace sluice::llm
