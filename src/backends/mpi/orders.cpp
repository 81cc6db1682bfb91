#include "backends/mpi/orders.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace sluice::mpi {

void Message::put_bytes(std::span<const std::byte> bytes) {
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
}

void Message::take_bytes(std::span<std::byte> out) {
  if (out.size() > bytes_.size() - taken_) throw std::runtime_error("another rank's message ends too soon");
  std::copy_n(bytes_.data() + taken_, out.size(), out.begin());
  taken_ += out.size();
}

void Message::send(Link& link, int peer) const {
  const size_t size = bytes_.size();
  link.exchange(std::array{Send{peer, std::as_bytes(std::span(&size, 1))}, Send{peer, bytes_}}, {});
}

Message Message::receive(Link& link, int peer) {
  size_t size = 0;
  link.exchange({}, std::array{Receive{peer, std::as_writable_bytes(std::span(&size, 1))}});
  Message message;
  message.bytes_.resize(size);
  link.exchange({}, std::array{Receive{peer, message.bytes_}});
  return message;
}

void put_limits(const Limits& limits, Message& message) {
  message.put(std::array{limits.max_batch_tokens, limits.max_sequences, limits.max_logit_rows,
                         limits.max_context, limits.state_slots});
  message.put_list(limits.pages);
}

Limits take_limits(Message& message) {
  const auto [tokens, sequences, logit_rows, context, slots] = message.take<std::array<int, 5>>();
  Limits limits{tokens, sequences, logit_rows, context, {}, slots};
  message.take_list(limits.pages);
  return limits;
}

void put_batch(const Batch& batch, Message& message) {
  message.put_list(batch.tokens);
  message.put_list(batch.logit_rows);
  message.put(batch.sequences.size());
  for (const BatchSequence& sequence : batch.sequences) {
    message.put(std::array{sequence.first_row, sequence.rows, sequence.position, sequence.state_slot});
    message.put(sequence.page_tables.size());
    for (const std::span<const PageId> table : sequence.page_tables) message.put_list(table);
  }
}

ReceivedBatch::ReceivedBatch(Message& message) {
  message.take_list(batch.tokens);
  message.take_list(batch.logit_rows);
  batch.sequences.resize(message.take<size_t>());
  for (BatchSequence& sequence : batch.sequences) {
    const auto [first_row, rows, position, slot] = message.take<std::array<int, 4>>();
    sequence = {first_row, rows, position, {}, slot};
    sequence.page_tables.resize(message.take<size_t>());
    for (std::span<const PageId>& table : sequence.page_tables) {
      message.take_list(page_tables.emplace_back());
      table = page_tables.back();
    }
  }
}

}  // namespace sluice::mpi
