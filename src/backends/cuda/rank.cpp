#include "backends/cuda/rank.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cuda/kernels/sampling.h"

namespace sluice::cuda {
namespace {

// Larger steps run long enough to hide their launches.
constexpr int kMaxGraphRows = 512;
// A microbatch reads all the weights again, so it needs enough rows to be bound by arithmetic instead.
constexpr int kLeastMicrobatchRows = 256;
constexpr int kMostMicrobatchesPerStage = 4;

// Steps of up to this many rows share a graph.
int graph_rows(int rows) {
  return rows <= 64 ? static_cast<int>(std::bit_ceil<unsigned>(rows)) : round_up(rows, 64);
}

}  // namespace

Rank::Rank(std::unique_ptr<Program> program, const std::vector<DevicePtr>& devices, const Limits& limits,
           const RunnerOptions& options)
    : program_(std::move(program)),
      on_launch_(options.on_launch),
      max_graph_rows_(std::min(limits.max_batch_tokens, limits.max_logit_rows)),
      host_experts_(std::exchange(program_->host_experts, {}), limits.max_batch_tokens, options.precision,
                    options.pool) {
  for (size_t index = 0; index < devices.size(); ++index) {
    const DevicePtr& device = devices[index];
    DeviceProgram& own = program_->devices[index];
    const CachePlacement pools = place_pools(program_->cache.parts[index], limits);
    Gpu& gpu = gpus_.emplace_back(Gpu{Stream(device), DeviceBuffer(device, own.weights.bytes()),
                                      DeviceBuffer(device, own.activation_bytes),
                                      DeviceBuffer(device, pools.bytes)});
    if (own.pinned_bytes > 0) gpu.pinned = PinnedBuffer(device, own.pinned_bytes);
    gpu.memory = {.weights = gpu.weights.address(),
                  .activations = gpu.activations.address(),
                  .pinned = std::bit_cast<Address>(gpu.pinned.bytes().data())};
    for (const size_t offset : pools.offsets) gpu.memory.pools.push_back(gpu.cache.address() + offset);
    gpu.stream.zero(gpu.cache.address(), pools.bytes);
    own.weights.upload(gpu.stream, gpu.weights.address(), *options.pool);
  }
  if (program_->part.ranks > 1) load_kernels();
}

Rank::Rank(const Rank& target, const Limits& limits, const RunnerOptions& options)
    : program_(target.program_->draft_head),
      on_launch_(options.on_launch),
      max_graph_rows_(limits.max_batch_tokens),
      host_experts_({}, limits.max_batch_tokens, options.precision, options.pool) {
  for (size_t index = 0; const Gpu& shared : target.gpus_) {
    const size_t bytes = program_->devices[index++].activation_bytes;
    Gpu& gpu = gpus_.emplace_back(Gpu{.stream = shared.stream,
                                      .activations = DeviceBuffer(shared.stream.device(), bytes),
                                      .memory = shared.memory,
                                      .communicator = shared.communicator});
    gpu.memory.activations = gpu.activations.address();
  }
  if (program_->part.ranks > 1) load_kernels();
}

// A step with collectives may load none. Doubling the rows reaches every GEMM tile.
void Rank::load_kernels() const {
  for (const Stage& stage : program_->stages) {
    if (stage.kind != Stage::Kind::kLaunch) continue;
    const Gpu& gpu = gpus_[stage.device];
    const std::function<void(const KernelCall&)> load = [&](const KernelCall& call) {
      gpu.stream.device()->function(call.kernel, call.shared_bytes);
    };
    for (int rows = 0, most = program_->max_rows[stage.space]; rows < most;) {
      rows = std::clamp(2 * rows, 1, most);
      stage.launch({gpu.memory,
                    program_->devices[stage.device].lists,
                    {.rows = {rows, rows, rows}, .sequences = 1, .has_drafts = true},
                    rows,
                    load});
    }
  }
}

void Rank::connect(std::span<const Communicator::Id> ids) {
  for (size_t index = 0; index < gpus_.size(); ++index)
    gpus_[index].communicator.emplace(gpus_[index].stream.device(), ids[index], program_->part.rank,
                                      program_->part.ranks);
}

bool Rank::is_one_stream() const {
  return gpus_.size() == 1 && program_->part.ranks == 1 &&
         std::ranges::all_of(program_->stages,
                             [](const Stage& stage) { return stage.kind == Stage::Kind::kLaunch; });
}

void Rank::prepare(const StepRows& rows, int sequences) {
  const int tokens = static_cast<int>(rows.of[kTokenRows].size());
  has_drafts_ = std::ranges::any_of(rows.of[kTokenRows],
                                    [](const StepRow& row) { return row.sequence->draft_rows > 0; });
  // Draft rows are kept in the order of one list of sequences.
  const int most =
      program_->is_pipelined && !has_drafts_ ? kMostMicrobatchesPerStage * static_cast<int>(gpus_.size()) : 1;
  const int count = std::min(most, tokens / kLeastMicrobatchRows);
  const std::vector<StepRows> several = count > 1 ? rows.microbatches(count) : std::vector<StepRows>();
  const std::span<const StepRows> parts = count > 1 ? std::span(several) : std::span(&rows, 1);
  for (size_t device = 0; device < gpus_.size(); ++device) upload_lists(device, parts);

  microbatches_.clear();
  logit_rows_ = 0;
  for (const StepRows& part : parts) {
    StepBounds& bounds =
        microbatches_.emplace_back(StepBounds{{}, parts.size() == 1 ? sequences : 0, true, logit_rows_});
    for (int space = 0; space < kRowSpaces; ++space)
      bounds.rows[space] = static_cast<int>(part.of[space].size());
    if (parts.size() > 1) part.for_each_sequence(kTokenRows, [&](int, int) { ++bounds.sequences; });
    logit_rows_ += bounds.rows[kLogitRows];
  }
  const bool has_long_chunk = std::ranges::any_of(
      rows.of[kTokenRows], [](const StepRow& row) { return row.sequence->rows > kMaxShortChunk; });
  const bool suits_graph = parts.size() == 1 && tokens == logit_rows_ && rows.of[kEncoderRows].empty() &&
                           tokens > 0 && tokens <= kMaxGraphRows && !has_long_chunk;
  graph_rows_ = suits_graph ? std::min(graph_rows(tokens), max_graph_rows_) : 0;
  if (suits_graph) microbatches_ = {{{graph_rows_, graph_rows_, 0}, graph_rows_}};
  microbatches_.front().has_drafts = has_drafts_;
  microbatches_.front().has_long_chunks = !suits_graph;
}

void Rank::upload_lists(size_t device, std::span<const StepRows> microbatches) {
  Gpu& gpu = gpus_[device];
  std::vector<std::byte> earlier;
  std::span<const std::byte> last;
  gpu.list_offsets.clear();
  for (const StepRows& rows : microbatches) {
    earlier.insert(earlier.end(), last.begin(), last.end());
    earlier.resize(round_up(earlier.size(), 16));
    gpu.list_offsets.push_back(earlier.size());
    last = program_->devices[device].lists.encode(rows);
  }
  const size_t bytes = earlier.size() + last.size();
  if (bytes == 0) return;  // a draft head runs on one of the devices
  has_stale_graphs_ |= bytes > gpu.lists.host().size();
  gpu.lists.reserve(gpu.stream, bytes);
  std::ranges::copy(last, std::ranges::copy(earlier, gpu.lists.host().begin()).out);
  gpu.lists.upload(gpu.stream, bytes);
}

void Rank::use_lists_of(size_t microbatch) {
  for (size_t device = 0; device < gpus_.size(); ++device) {
    Gpu& gpu = gpus_[device];
    const size_t offset = gpu.list_offsets[microbatch];
    gpu.memory.lists = gpu.lists.address() + offset;
    program_->devices[device].lists.recall(gpu.lists.host().subspan(offset));
  }
}

void Rank::drop_graphs() {
  graphs_.clear();
  has_stale_graphs_ = false;
}

// The first step of a size is launched directly, which loads its kernels and lets NCCL make its connections.
// The second is captured.
bool Rank::capture_is_due() const {
  const auto found = graphs_.find(graph_key());
  return found != graphs_.end() && found->second.empty();
}

void Rank::capture() {
  use_lists_of(0);
  StepGraphs graphs;
  for (size_t first = 0; first < program_->stages.size();) {
    const std::span<const Stage> stages = launches_from(first);
    if (!stages.empty())
      graphs[first] =
          gpus_[stages.front().device].stream.capture([&] { launch(stages, microbatches_.front()); });
    first += std::max<size_t>(1, stages.size());
  }
  graphs_[graph_key()] = std::move(graphs);
}

void Rank::run() {
  const auto found = graphs_.find(graph_key());
  for (size_t index = 0; index < microbatches_.size(); ++index) {
    use_lists_of(index);
    run_stages(microbatches_[index], found != graphs_.end() ? &found->second : nullptr);
  }
  if (graph_rows_ > 0) graphs_.try_emplace(graph_key());
}

void Rank::copy_sampled_tokens(Address results) {
  static const Kernel kernel{"sampling", "copy_sampled_tokens"};
  const Gpu& gpu = gpus_.front();
  for (int space = 0; space < kRowSpaces; ++space) {
    const std::optional<ListId> list = program_->devices.front().row_lists[space];
    const int rows = microbatches_.front().rows[space];
    if (!list || rows == 0) continue;
    const SampledTokenParams params{{pointer<ListHeader>(gpu.lists.address() + *list * sizeof(ListHeader))},
                                    pointer<SampleResult>(results)};
    if (on_launch_) on_launch_(kernel);
    gpu.stream.launch(
        {kernel, {ceil_div(rows, kSampledTokenThreads), 1, 1}, kSampledTokenThreads, 0, &params});
  }
}

void Rank::accept_drafts(const StepRows& rows, int sequences) {
  prepare(rows, sequences);
  use_lists_of(0);
  for (const Stage& stage : program_->accept_stages) launch({&stage, 1}, microbatches_.front());
}

void Rank::wait() const {
  for (const Gpu& gpu : gpus_) gpu.stream.wait();
}

std::span<const Stage> Rank::launches_from(size_t first) const {
  const std::span<const Stage> rest = std::span(program_->stages).subspan(first);
  return {rest.begin(), std::ranges::find_if(rest, [&](const Stage& stage) {
            return stage.kind != Stage::Kind::kLaunch || stage.device != rest.front().device;
          })};
}

void Rank::run_stages(const StepBounds& bounds, const StepGraphs* graphs) {
  const std::vector<Stage>& all = program_->stages;
  for (size_t first = 0; first < all.size();) {
    const Stage& stage = all[first];
    const Stream& stream = gpus_[stage.device].stream;
    if (first > 0 && all[first - 1].device != stage.device)
      stream.follow(gpus_[all[first - 1].device].stream);
    const std::span<const Stage> launches = launches_from(first);
    switch (stage.kind) {
      case Stage::Kind::kLaunch:
        graphs != nullptr ? stream.replay(graphs->at(first)) : launch(launches, bounds);
        break;
      case Stage::Kind::kTransfer:
        transfer(stage, bounds);
        break;
      case Stage::Kind::kMark:
        stream.mark();
        break;
      case Stage::Kind::kHostExperts:
        run_host_experts(stage, bounds);
        break;
    }
    first += std::max<size_t>(1, launches.size());
  }
}

void Rank::launch(std::span<const Stage> stages, const StepBounds& bounds) const {
  const Gpu& gpu = gpus_[stages.front().device];
  const std::function<void(const KernelCall&)> run_kernel = [&](const KernelCall& call) {
    if (on_launch_) on_launch_(call.kernel);
    gpu.stream.launch(call);
  };
  for (const Stage& stage : stages) {
    if (const int rows = bounds.rows[stage.space]; rows > 0) {
      stage.launch({gpu.memory, program_->devices[stage.device].lists, bounds, rows, run_kernel, &gpu.stream,
                    gpu.communicator ? &*gpu.communicator : nullptr});
    }
  }
}

void Rank::transfer(const Stage& stage, const StepBounds& bounds) const {
  const size_t rows = bounds.rows[stage.space];
  if (rows == 0) return;
  const Gpu& from = gpus_[stage.source->device];
  const Gpu& to = gpus_[stage.device];
  to.stream.copy_from(*from.stream.device(), to.memory.of(*stage.target, bounds.first_logit_row),
                      from.memory.of(*stage.source, bounds.first_logit_row), rows * stage.source->stride);
  // Its next microbatch overwrites the source.
  if (microbatches_.size() > 1) from.stream.follow(to.stream);
}

// The GPU's own experts have been launched by now, and run meanwhile.
void Rank::run_host_experts(const Stage& stage, const StepBounds& bounds) {
  // A graph's bounds may be more than the step has.
  const int rows = graph_rows_ > 0 ? logit_rows_ : bounds.rows[stage.space];
  if (rows == 0) return;
  const Gpu& gpu = gpus_[stage.device];
  const auto rows_of = [&](const Buffer& buffer) {
    return Rows{pointer<char>(gpu.memory.of(buffer)), buffer.stride};
  };
  gpu.stream.wait_for_mark();
  host_experts_.run(stage.host_layer, rows, rows_of(*stage.source), rows_of(*stage.target));
}

}  // namespace sluice::cuda
