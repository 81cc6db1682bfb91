#include "backends/cuda/step_lists.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "backends/cuda/adapter.h"
#include "graph/mrope.h"

namespace sluice::cuda {
namespace {

void add_embedding(const StepRow& from, const RowNeeds& needs, Row& row, std::vector<float>& embeddings) {
  const InputEmbeds* embeds = embeds_at(from.sequence->inputs_embeds, from.position);
  if (embeds == nullptr) {
    if (!needs.embedding_required) return;
    throw std::out_of_range("position " + std::to_string(from.position) + " has no inputs_embeds");
  }
  if (embeds->width < needs.embedding_width) {
    throw std::out_of_range("inputs_embeds has " + std::to_string(embeds->width) +
                            " columns, and the model reads " + std::to_string(needs.embedding_width));
  }
  row.embedding = static_cast<int>(embeddings.size());
  const float* values =
      embeds->values->data() + static_cast<size_t>(from.position - embeds->position) * embeds->width;
  embeddings.insert(embeddings.end(), values, values + needs.embedding_width);
}

// Drafts are short, and stay whole so that their state can be rolled back.
bool can_cut_between(const StepRow& before, const StepRow& after) {
  constexpr int kLongestWhole = 128;
  if (before.sequence != after.sequence) return true;
  const InputEmbeds* embeds = embeds_at(after.sequence->inputs_embeds, after.position);
  return after.sequence->rows > kLongestWhole &&
         (embeds == nullptr || !embeds->bidirectional || embeds->position == after.position);
}

}  // namespace

void StepRows::assign(const StepInput& input, bool has_encoder) {
  for (std::vector<StepRow>& rows : of) rows.clear();
  std::vector<StepRow>& logits = of[kLogitRows];
  std::span<const SampledToken> sampled = input.sampled_tokens;
  for (int row = 0; const StepSequence& sequence : input.sequences) {
    for (int position = sequence.position; position < sequence.position + sequence.rows; ++position, ++row) {
      const bool encodes = has_encoder && embeds_at(sequence.inputs_embeds, position) != nullptr;
      std::vector<StepRow>& rows = of[encodes ? kEncoderRows : kTokenRows];
      rows.push_back({&sequence, position, input.tokens[row], static_cast<int>(rows.size())});
      if (!sampled.empty() && sampled.front().row == row) {
        rows.back().token = ~sampled.front().sample;
        sampled = sampled.subspan(1);
      }
      if (logits.size() == input.logit_rows.size() || input.logit_rows[logits.size()] != row) continue;
      if (encodes)
        throw std::out_of_range("row " + std::to_string(row) + " is an encoder input, and has no logits");
      logits.push_back(rows.back());
    }
  }
}

void StepRows::for_each_sequence(RowSpace space, const std::function<void(int, int)>& visit) const {
  const std::vector<StepRow>& rows = of[space];
  for (int first = 0, end = 0; first < std::ssize(rows); first = end) {
    while (end < std::ssize(rows) && rows[end].sequence == rows[first].sequence) ++end;
    visit(first, end);
  }
}

std::vector<StepRows> StepRows::microbatches(int count) const {
  if (count <= 1 || !of[kEncoderRows].empty()) return {*this};
  const std::vector<StepRow>& tokens = of[kTokenRows];
  const int total = static_cast<int>(tokens.size());
  std::vector<StepRows> parts;
  for (int part = 1, first = 0; first < total; ++part) {
    int end = total * part / count;
    if (end <= first) continue;
    while (end < total && !can_cut_between(tokens[end - 1], tokens[end])) ++end;
    StepRows& rows = parts.emplace_back();
    for (const RowSpace space : {kTokenRows, kLogitRows}) {
      for (const StepRow& row : of[space]) {
        if (row.token_row >= first && row.token_row < end)
          rows.of[space].emplace_back(row).token_row -= first;
      }
    }
    first = end;
  }
  return parts;
}

ListId StepLists::add(const std::string& key, int count, Writer writer) {
  const auto [entry, is_new] = ids_.try_emplace(key, static_cast<ListId>(headers_.size()));
  if (is_new) {
    headers_.resize(headers_.size() + count);
    writers_.emplace_back(entry->second, std::move(writer));
  }
  return entry->second;
}

std::span<const std::byte> StepLists::encode(const StepRows& rows) {
  const std::span<const std::byte> headers = std::as_bytes(std::span(headers_));
  bytes_.resize(headers.size());
  for (const auto& [first, writer] : writers_) writer(rows, first, *this);
  std::ranges::copy(headers, bytes_.begin());
  return bytes_;
}

void StepLists::recall(std::span<const std::byte> encoded) {
  const std::span<std::byte> headers = std::as_writable_bytes(std::span(headers_));
  std::ranges::copy(encoded.first(headers.size()), headers.begin());
}

void StepLists::write_bytes(ListId list, std::span<const std::byte> bytes, int count) {
  bytes_.resize(round_up(bytes_.size(), 16));
  if (bytes_.size() + bytes.size() > INT_MAX) throw std::length_error("a step's inputs take more than 2 GiB");
  headers_[list] = {static_cast<int>(bytes_.size() - list * sizeof(ListHeader)), count};
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
}

void write_rows(std::span<const StepRow> rows, const RowNeeds& needs, int device, ListId first,
                StepLists& lists) {
  std::vector<Row> items;
  items.reserve(rows.size());
  std::vector<float> embeddings;
  for (const StepRow& from : rows) {
    Row& row = items.emplace_back(Row{from.token, from.position, from.token_row});
    if (needs.mrope)
      std::ranges::copy(mrope_positions(from.sequence->inputs_embeds, from.position), row.mrope_positions);
    if (needs.embedding_width > 0) add_embedding(from, needs, row, embeddings);
    if (needs.lora && from.sequence->adapter) {
      const auto& adapter = dynamic_cast<const DeviceAdapter&>(*from.sequence->adapter);
      row.lora_sites = adapter.sites();
      row.lora = adapter.weights(device);
    }
  }
  lists.write(first, items);
  lists.write(first + 1, embeddings);
}

}  // namespace sluice::cuda
