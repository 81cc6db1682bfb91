// The routes that load and unload LoRA adapters.
#include "api/field.h"
#include "server/routes.h"
#include "service/adapters.h"

namespace sluice::server {
namespace {

HttpResponse success(std::string_view name, std::string_view deed) {
  return {200, "Success: LoRA adapter '" + std::string(name) + "' " + std::string(deed) + " successfully.",
          kTextType};
}

HttpResponse load(const Exchange& exchange) {
  const api::json::value value = api::parse_object(exchange.request.body, "the body");
  const api::Field body(value);
  const std::string name(body["lora_name"].required().text());
  exchange.serving.service->options().adapters->load(name, std::string(body["lora_path"].required().text()),
                                                     body["load_inplace"].boolean().value_or(false));
  return success(name, "added");
}

HttpResponse unload(const Exchange& exchange) {
  const api::json::value value = api::parse_object(exchange.request.body, "the body");
  const std::string_view name = api::Field(value)["lora_name"].required().text();
  exchange.serving.service->options().adapters->unload(name);
  return success(name, "removed");
}

}  // namespace

std::vector<Route> adapter_routes() {
  return {
      {"POST", "/v1/load_lora_adapter", Audience::kUser, false, load, "Load a LoRA adapter under a name",
       Ability::kLoadAdapters},
      {"POST", "/v1/unload_lora_adapter", Audience::kUser, false, unload, "Forget a LoRA adapter",
       Ability::kLoadAdapters},
  };
}

}  // namespace sluice::server
