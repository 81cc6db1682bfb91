// A tokenizer.json small enough to build in a test: a token for each byte, whose id is the byte, and some
// more.
#pragma once

#include <string>
#include <vector>

#include "text/utf8.h"

namespace sluice::text {

inline std::string byte_tokenizer_json(const std::vector<std::string>& special,
                                       const std::vector<std::string>& ordinary = {}) {
  const auto quoted = [](const std::string& text) {
    std::string json = "\"";
    for (const char byte : text)
      json += byte == '"' || byte == '\\' ? std::string{'\\', byte} : std::string{byte};
    return json + "\"";
  };
  std::string vocabulary;
  char32_t stand_in = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    std::string piece;
    append_code_point(printable ? byte : stand_in++, piece);
    vocabulary += (byte > 0 ? "," : "") + quoted(piece) + ":" + std::to_string(byte);
  }
  std::string added;
  int id = 256;
  for (const auto* list : {&special, &ordinary}) {
    for (const std::string& token : *list) {
      added += added.empty() ? "" : ",";
      added += R"({"id":)" + std::to_string(id++) + R"(,"content":)" + quoted(token) +
               R"(,"single_word":false,"lstrip":false,"rstrip":false,"normalized":false,"special":)" +
               (list == &special ? "true}" : "false}");
    }
  }
  const std::string byte_level =
      R"({"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false,"use_regex":true})";
  return R"({"version":"1.0","added_tokens":[)" + added + R"(],"pre_tokenizer":)" + byte_level +
         R"(,"decoder":)" + byte_level + R"(,"model":{"type":"BPE","vocab":{)" + vocabulary +
         R"(},"merges":[]}})";
}

}  // namespace sluice::text
