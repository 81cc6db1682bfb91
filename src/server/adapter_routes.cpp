// The routes that load and unload LoRA adapters.
#include "api/field.h"
#include "llm/lora/registry.h"
#include "server/routes.h"

namespace sluice::server {
namespace {

HttpResponse success(std::string_view name, std::string_view deed) {
  return {200, "Success: LoRA adapter '" + std::string(name) + "' " + std::string(deed) + " successfully.",
          kTextType};
}

HttpResponse load(const RouteContext& http) {
  const api::json::value value = api::parse_object(http.request.body, "the body");
  const api::Field body(value);
  const std::string name(body["lora_name"].required().text());
  if (const Serving* other = http.models.find(name); other != nullptr && other != &http.serving)
    throw RequestError("lora_name", "the name " + api::excerpt(name) + " is taken");
  http.serving.async_llm().loras()->load(name, std::string(body["lora_path"].required().text()),
                                         body["load_inplace"].boolean().value_or(false));
  return success(name, "added");
}

HttpResponse unload(const RouteContext& http) {
  const api::json::value value = api::parse_object(http.request.body, "the body");
  const std::string_view name = api::Field(value)["lora_name"].required().text();
  http.serving.async_llm().loras()->unload(name);
  return success(name, "removed");
}

}  // namespace

std::vector<Route> adapter_routes() {
  return {
      {"POST", "/v1/load_lora_adapter", AccessLevel::kUser, false, load, "Load a LoRA adapter under a name",
       Capability::kLoadAdapters},
      {"POST", "/v1/unload_lora_adapter", AccessLevel::kUser, false, unload, "Forget a LoRA adapter",
       Capability::kLoadAdapters},
  };
}

}  // namespace sluice::server
