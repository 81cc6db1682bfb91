// Turns a graph's nodes into a Program's stages. The files in stages/ do that for each kind of op, with this
// class.
#pragma once

#include <memory>
#include <tuple>

#include "backends/cuda/kernels/rowwise.h"
#include "backends/cuda/program.h"

namespace sluice::cuda {

// A RowOp whose addresses are not known yet.
struct PlannedRowOp {
  RowOp op;
  std::array<View, 2> inputs;
  View output;
  std::function<void(const Launch&, RowOp&)> bind;  // sets its other pointers; may be empty
};

// A projection's weights as they will be stored.
struct WeightSource {
  Projection projection;
  Packing packing;
};

class Lowering {
 public:
  Lowering(const Graph& source, const Limits& step_limits, const Precision& number_types,
           std::span<const DeviceInfo> targets, Program& program);

  void run();

  const Graph& graph;
  const Limits& limits;
  const Precision& precision;

  // All of these are for the device and the row space of the node that is being lowered.
  RowSpace space() const { return space_; }
  int max_rows() const { return program_.max_rows[space_]; }
  int multiprocessors() const { return targets_[device_].multiprocessors; }
  DeviceProgram& device() const { return program_.devices[device_]; }
  const ModelPart& part() const { return program_.part; }
  int offloaded_experts(int index) const { return program_.offloaded_experts[index]; }
  const CachePlan& cache() const { return program_.cache; }
  const CacheLayout& cache_part() const { return program_.cache.parts[device_]; }
  CachePlan::Layer cache_layer(int cache) const;
  ListId row_list() const;  // of Row, and the next of their input embeddings

  const Node& node(int index) const { return graph.nodes()[index]; }
  // Whether that node can share a stage with the present one.
  bool runs_here(int index) const;
  // Whether node `user` is all that reads the value of node `index`.
  bool feeds_only(int index, int user) const;
  const WeightSource& source(const Projection& projection) const { return sources_.at(&projection); }

  // The value, copied to this device and space, and converted, if need be.
  View input(Value value, Dtype dtype = Dtype::kF32);
  // The number type in which the ranks exchange the terms of that AllReduce node.
  Dtype term_dtype(int index) const;
  // A buffer for the node's result. If only GEMMs read that, it is in their number type.
  View output(int index);
  void set_output(int index, const View& view) { results_[index] = view; }
  // With `copies`, each row of the space has that many consecutive ones.
  View rows(int width, Dtype dtype, int copies = 1);
  View scratch(size_t bytes);
  // Rows of floats that outlast the step, one for each draft row. All ops share the second kind.
  View draft_rows(int width);
  View discarded_draft_rows(int width);

  void add_stage(std::initializer_list<View> used, std::function<void(const Launch&)> launch);
  // Has the CPU run a MoE layer's offloaded experts from `input` to `output`, while the GPU runs the stages
  // that are added from now on. `finish` is called before the first node that needs the layer's result.
  void start_host_experts(int index, const View& input, const View& output, std::function<void()> finish);
  void add_accept_stage(std::function<void(const Launch&)> launch);
  // Joins the stage before, if that is row-wise too and has room.
  void add_row_op(PlannedRowOp planned);

  [[noreturn]] void refuse(const std::string& detail = "") const;

 private:
  struct RowStage;

  void choose_sources();
  std::optional<Dtype> gemm_input(int user, int index) const;
  int lower(int index);
  void finish_host_experts();
  void enter_device(int device);
  View brought_here(Value value);
  void begin_stage(Stage stage);
  void use(const View& view);
  void keep_rows_in_shared_memory();

  std::span<const DeviceInfo> targets_;
  Program& program_;
  std::vector<RowSpace> spaces_;
  std::vector<std::vector<int>> users_;  // by node; kOutside stands for the runner
  std::map<const Projection*, WeightSource> sources_;
  std::vector<View> results_;
  std::map<std::tuple<int, int, RowSpace, Dtype>, View> copies_;  // by node and device first
  std::map<int, std::shared_ptr<RowStage>> row_stages_;           // by stage
  std::function<void()> finish_host_experts_;  // of `host_node_`; empty while the CPU has no work
  int host_node_ = 0;
  std::map<std::pair<int, int>, View> discarded_;  // by device and width
  int index_ = 0;
  int device_ = 0;
  RowSpace space_ = kTokenRows;
};

// The most columns that one block takes through a row-wise stage. Wider elementwise ops have stages of their
// own.
inline constexpr int kMaxBlockColumns = 16384;

GatingParams gating_params(const Gating& gating);

// These are in stages/. The first fuses nodes, and returns the next one to lower.
int lower_linear(Lowering& lowering, int index);
void lower_grouped_linear(Lowering& lowering, int index);
void lower_experts(Lowering& lowering, int index);
void lower_embed(Lowering& lowering, int index);
void lower_kv_write(Lowering& lowering, int index);
void lower_attention(Lowering& lowering, int index);
void lower_recurrent(Lowering& lowering, int index);
void lower_sparse(Lowering& lowering, int index);
void lower_previous_row(Lowering& lowering, int index);
void lower_rowwise(Lowering& lowering, int index);
void lower_all_reduce(Lowering& lowering, int index);

// Gives rank 0 the whole of the logits, of which `shard` is this rank's. Other ranks get theirs back.
Program::Output gather_logits(Lowering& lowering, const Program::Output& shard);

// Copies runs of `run` columns from every `from` columns to every `to`, with zeros between them.
void respace(Lowering& lowering, const View& input, const View& output, int runs, int run, int from, int to);

}  // namespace sluice::cuda
