#include "distributed/mpi/messages.h"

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

void Message::send(Communicator& communicator, int peer) const {
  const size_t size = bytes_.size();
  communicator.exchange(std::array{Send{peer, std::as_bytes(std::span(&size, 1))}, Send{peer, bytes_}}, {});
}

Message Message::receive(Communicator& communicator, int peer) {
  size_t size = 0;
  communicator.exchange({}, std::array{Receive{peer, std::as_writable_bytes(std::span(&size, 1))}});
  Message message;
  message.bytes_.resize(size);
  communicator.exchange({}, std::array{Receive{peer, message.bytes_}});
  return message;
}

void put_limits(const Limits& limits, Message& message) {
  message.put(std::array{limits.max_batch_tokens, limits.max_sequences, limits.max_logit_rows,
                         limits.max_context, limits.state_slots});
  message.put(limits.shared_bytes);
  message.put_list(limits.blocks);
}

Limits take_limits(Message& message) {
  const auto [tokens, sequences, logit_rows, context, slots] = message.take<std::array<int, 5>>();
  Limits limits{tokens, sequences, logit_rows, context, {}, slots, message.take<size_t>()};
  message.take_list(limits.blocks);
  return limits;
}

void put_profile(const MemoryProfile& profile, Message& message) {
  message.put(std::array{profile.weight_bytes, profile.layout.state_bytes, profile.devices.size(),
                         profile.notes.size()});
  message.put(profile.layout.can_share);
  message.put_list(profile.layout.groups);
  for (const DeviceMemory& device : profile.devices) {
    message.put_list(device.name);
    message.put(std::array{device.free_bytes, device.total_bytes, device.taken_bytes});
    message.put(device.cache_fraction);
  }
  for (const std::string& note : profile.notes) message.put_list(note);
}

MemoryProfile take_profile(Message& message) {
  const auto [weight_bytes, state_bytes, devices, notes] = message.take<std::array<size_t, 4>>();
  MemoryProfile profile{{.state_bytes = state_bytes, .can_share = message.take<bool>()}, weight_bytes};
  message.take_list(profile.layout.groups);
  profile.devices.resize(devices);
  for (DeviceMemory& device : profile.devices) {
    std::string name;
    message.take_list(name);
    const auto [free, total, taken] = message.take<std::array<size_t, 3>>();
    device = {name, free, total, taken, message.take<double>()};
  }
  profile.notes.resize(notes);
  for (std::string& note : profile.notes) message.take_list(note);
  return profile;
}

void put_step_input(const StepInput& batch, Message& message) {
  message.put_list(batch.tokens);
  message.put_list(batch.logit_rows);
  message.put(batch.sequences.size());
  for (const StepSequence& sequence : batch.sequences) {
    message.put(std::array{sequence.first_row, sequence.rows, sequence.position, sequence.state_slot});
    message.put(sequence.block_tables.size());
    for (const std::span<const BlockId> table : sequence.block_tables) message.put_list(table);
    message.put(sequence.inputs_embeds.size());
    for (const InputEmbeds& embeds : sequence.inputs_embeds) {
      message.put(std::array{embeds.position, embeds.rows, embeds.width, embeds.grid_columns,
                             int{embeds.bidirectional}});
      const bool is_read = embeds.values && embeds.end() > sequence.position &&
                           embeds.position < sequence.position + sequence.rows;
      message.put_list(is_read ? std::span(*embeds.values) : std::span<const float>());
    }
  }
}

StepInput take_step_input(Message& message) {
  StepInput batch;
  message.take_list(batch.tokens);
  message.take_list(batch.logit_rows);
  batch.sequences.resize(message.take<size_t>());
  for (StepSequence& sequence : batch.sequences) {
    const auto [first_row, rows, position, slot] = message.take<std::array<int, 4>>();
    sequence = {first_row, rows, position, {}, slot};
    sequence.block_tables.resize(message.take<size_t>());
    for (std::vector<BlockId>& table : sequence.block_tables) message.take_list(table);
    sequence.inputs_embeds.resize(message.take<size_t>());
    for (InputEmbeds& embeds : sequence.inputs_embeds) {
      const auto [first, count, width, grid_columns, bidirectional] = message.take<std::array<int, 5>>();
      const auto values = std::make_shared<std::vector<float>>();
      message.take_list(*values);
      embeds = {first, count, width, values, grid_columns, bidirectional != 0};
    }
  }
  return batch;
}

}  // namespace sluice::mpi
