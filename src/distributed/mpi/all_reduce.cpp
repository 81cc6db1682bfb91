#include "distributed/mpi/all_reduce.h"

#include <algorithm>

namespace sluice::mpi {
namespace {

// Up to this many values, a second round of messages costs more than sending them all to everyone.
constexpr size_t kFewValues = 8192;

}  // namespace

// Either every rank sums everything, or this is a reduce-scatter followed by an all-gather.
void AllReducer::sum(std::span<float> values) {
  const int ranks = communicator_.ranks();
  const bool in_parts = ranks > 2 && values.size() > kFewValues;
  const auto part = [&](int rank) {
    const size_t first = values.size() * rank / ranks;
    return in_parts ? values.subspan(first, values.size() * (rank + 1) / ranks - first) : values;
  };
  const auto exchange = [&](const auto& outgoing, const auto& incoming) {
    sends_.clear();
    receives_.clear();
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == communicator_.rank()) continue;
      sends_.push_back({peer, std::as_bytes(outgoing(peer))});
      receives_.push_back({peer, std::as_writable_bytes(incoming(peer))});
    }
    communicator_.exchange(sends_, receives_);
  };

  const std::span<float> own = part(communicator_.rank());
  terms_.resize(std::max(terms_.size(), ranks * own.size()));
  const auto term = [&](int rank) { return std::span(terms_).subspan(rank * own.size(), own.size()); };
  std::ranges::copy(own, term(communicator_.rank()).begin());
  exchange(part, term);
  for (int rank = 1; rank < ranks; ++rank)
    std::ranges::transform(rank == 1 ? term(0) : own, term(rank), own.begin(), std::plus());
  if (in_parts) exchange([&](int) { return own; }, part);
}

}  // namespace sluice::mpi
