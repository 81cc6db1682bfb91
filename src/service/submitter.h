// Submits sequences that have no Reply, and counts them in the queue and the metrics like any other.
#pragma once

#include "engine/engine.h"
#include "service/service.h"

namespace sluice::service {

// A view: `engine` is the one that the service's runner owns. Any thread may use it.
class Submitter {
 public:
  Submitter(Service& service, engine::Engine& engine) : service_(service), engine_(engine) {}

  const Service& service() const { return service_; }

  // Throws RequestError if the queue has no room for this many more.
  void check_room(int sequences) const { service_.check_room(sequences); }
  engine::RequestId submit(engine::Request request) const;
  void cancel(engine::RequestId id) const { engine_.cancel(id); }

 private:
  Service& service_;
  engine::Engine& engine_;
};

}  // namespace sluice::service
