// A request's body, whose model is one that this server answers to.
#pragma once

#include "api/field.h"
#include "api/writer.h"
#include "server/routes.h"

namespace sluice::server {

// Its methods throw RequestError or Unavailable.
class Body {
 public:
  // Takes the request's JSON.
  explicit Body(const Exchange& exchange);
  // For fields that came in another form.
  Body(const Exchange& exchange, api::json::object fields);

  service::Service& service() const { return *exchange_.serving.service; }
  bool streams() const { return field["stream"].boolean().value_or(false); }

  // What the caches know this request by. It is never shown to the client.
  std::string cache_salt() const;
  // Likewise, for a reader that has found the client's salt itself.
  std::string cache_salt(std::string_view given) const;

  // For a request that is about to run.
  service::Origin admit() const;

 private:
  const Exchange& exchange_;
  api::json::value value_;

 public:
  api::Field field;
  api::Context context;
  std::string adapter;  // the model that it names, if that is a LoRA adapter
};

}  // namespace sluice::server
