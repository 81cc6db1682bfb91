// Renders a conversation as prompt text.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "chat/assets.h"
#include "chat/prompt/escaper.h"
#include "chat/prompt/tool_fallback.h"
#include "sluice/conversation.h"

namespace sluice::chat {

class Renderer {
 public:
  virtual ~Renderer() = default;

  // The result contains the Escaper's marks. `template_kwargs` are extra variables. Throws RequestError.
  virtual std::string render(const Conversation& conversation, const json::object& template_kwargs) const = 0;
  virtual ToolFallback tool_fallback() const { return {}; }
};

// The dialect and the escaper must outlive the renderer. Throws std::runtime_error for a broken template.
std::unique_ptr<Renderer> make_template_renderer(std::string_view source, const Assets& assets,
                                                 const Dialect& dialect, const Escaper& escaper,
                                                 bool content_as_parts);

// gpt-oss's Jinja template loses calls and departs from the format that the model was trained on.
std::unique_ptr<Renderer> make_harmony_renderer(const Escaper& escaper);

}  // namespace sluice::chat
