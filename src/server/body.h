// A request's body, whose model is one that this server answers to.
#pragma once

#include "api/field.h"
#include "api/ignored_fields.h"
#include "api/responses.h"
#include "api/writer.h"
#include "server/routes.h"

namespace sluice::server {

// Its methods throw RequestError or Unavailable.
class Body {
 public:
  // Takes the request's JSON.
  explicit Body(const RouteContext& http);
  // For fields that came in another form.
  Body(const RouteContext& http, api::json::object fields);

  const llm::InputProcessor& inputs() const { return http_.serving.async_llm().inputs(); }
  bool streams() const { return field["stream"].boolean().value_or(false); }

  // The client's cache salt, after that of its API key. It is never shown to the client.
  std::string cache_salt() const;
  // Likewise, for a reader that has found the client's salt itself.
  std::string cache_salt(std::string_view given) const;

  // Takes in what a router has added: `kv_transfer_params`, and the engine that its header names.
  void read_routing(api::Call& call) const;

  api::ResponseCall read_response() const;

  // For a request that has been read, and is about to run. Logs the fields that it ignores.
  Origin admit() const;

 private:
  const RouteContext& http_;
  api::json::value value_;
  api::FieldReads reads_;

 public:
  api::Field field;
  api::Context context;
  std::string adapter;  // the model that it names, if that is a LoRA adapter
};

}  // namespace sluice::server
