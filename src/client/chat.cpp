#include "client/chat.h"

#include <istream>
#include <ostream>
#include <utility>

#include "client/connection.h"

namespace sluice::client {
namespace {

namespace json = boost::json;

class Chat {
 public:
  Chat(const ChatOptions& options, std::ostream& out, std::ostream& notes)
      : connection_(options.url, options.api_key),
        model_(connection_.choose_model(options.model_name)),
        out_(out),
        notes_(notes) {
    if (!options.system_prompt.empty()) add("system", options.system_prompt);
  }

  const std::string& model() const { return model_; }

  // A turn that fails is reported and left out of the conversation.
  bool say(std::string_view message) {
    add("user", message);
    try {
      add("assistant", stream_reply());
      return true;
    } catch (const std::runtime_error& error) {
      messages_.pop_back();
      notes_ << "error: " << error.what() << '\n';
      return false;
    }
  }

 private:
  void add(std::string_view role, std::string_view content) {
    messages_.push_back(json::object{{"role", role}, {"content", content}});
  }

  std::string stream_reply() {
    std::string reply;
    bool is_reasoning = false;
    bool was_cut = false;
    const auto take = [&](const json::value& event) {
      std::string_view reasoning = text_at(event, "/choices/0/delta/reasoning");
      if (reasoning.empty()) reasoning = text_at(event, "/choices/0/delta/reasoning_content");
      if (!reasoning.empty() && !std::exchange(is_reasoning, true)) notes_ << "(thinking) ";
      print(notes_, reasoning);
      const std::string_view text = text_at(event, "/choices/0/delta/content");
      if (!text.empty() && std::exchange(is_reasoning, false)) notes_ << "\n\n";
      print(out_, text);
      reply += text;
      was_cut = was_cut || text_at(event, "/choices/0/finish_reason") == "length";
    };
    connection_.stream("/chat/completions", {{"model", model_}, {"messages", messages_}, {"stream", true}},
                       take);
    out_ << '\n' << std::flush;
    if (was_cut) notes_ << "(the reply was cut off by the length limit)\n";
    return reply;
  }

  Connection connection_;
  std::string model_;
  json::array messages_;
  std::ostream& out_;
  std::ostream& notes_;
};

}  // namespace

void print(std::ostream& out, std::string_view text) {
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool is_c1 = byte == 0xc2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xa0;
    if (is_c1) {
      ++i;
    } else if ((byte >= ' ' && byte != 0x7f) || byte == '\n' || byte == '\t') {
      out << text[i];
    }
  }
  out.flush();
}

int run_chat(const ChatOptions& options, std::istream& in, std::ostream& out, std::ostream& notes) {
  Chat chat(options, out, notes);
  if (options.quick) return chat.say(*options.quick) ? 0 : 1;

  print(notes, "Chatting with " + chat.model() + ". Ctrl-D leaves.\n");
  int status = 0;
  for (std::string line; notes << "> " << std::flush, std::getline(in, line);) {
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    if (line.ends_with('\r')) line.pop_back();
    if (line.find_first_not_of(" \t") != std::string::npos && !chat.say(line)) status = 1;
  }
  notes << '\n';
  return status;
}

}  // namespace sluice::client
