// ggml's functions, found at run time. One binary thus runs with no ggml, or with any from 0.12 on. That
// rules out ggml's numbers for its ops, which change between versions.
#pragma once

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>

#include <memory>
#include <string>

#include "backends/ggml/backend.h"

// clang-format off
#define SLUICE_GGML_FUNCTIONS(X)                                                                              \
  X(ggml_version) X(ggml_log_set) X(ggml_init) X(ggml_reset) X(ggml_free) X(ggml_tensor_overhead)             \
  X(ggml_graph_overhead_custom) X(ggml_new_graph_custom) X(ggml_build_forward_expand) X(ggml_graph_n_nodes)   \
  X(ggml_graph_node) X(ggml_get_first_tensor) X(ggml_get_next_tensor) X(ggml_new_tensor_4d) X(ggml_nbytes)    \
  X(ggml_nelements) X(ggml_row_size) X(ggml_type_size) X(ggml_blck_size) X(ggml_type_name) X(ggml_op_desc)    \
  X(ggml_set_input) X(ggml_set_output) X(ggml_view_1d) X(ggml_view_2d) X(ggml_reshape_4d) X(ggml_permute)     \
  X(ggml_transpose) X(ggml_cont) X(ggml_cast) X(ggml_concat) X(ggml_repeat_4d) X(ggml_get_rows)               \
  X(ggml_set_rows) X(ggml_add) X(ggml_add_id) X(ggml_sub) X(ggml_mul) X(ggml_scale) X(ggml_scale_bias)        \
  X(ggml_clamp) X(ggml_silu) X(ggml_gelu) X(ggml_gelu_erf) X(ggml_relu) X(ggml_sigmoid) X(ggml_tanh)          \
  X(ggml_softplus) X(ggml_swiglu_split) X(ggml_geglu_split) X(ggml_swiglu_oai) X(ggml_norm) X(ggml_rms_norm)  \
  X(ggml_mul_mat) X(ggml_mul_mat_id) X(ggml_rope_ext) X(ggml_soft_max) X(ggml_soft_max_ext)                   \
  X(ggml_soft_max_add_sinks) X(ggml_flash_attn_ext) X(ggml_flash_attn_ext_add_sinks) X(ggml_argsort_top_k)    \
  X(ggml_backend_load_all) X(ggml_backend_load_all_from_path) X(ggml_backend_dev_count)                       \
  X(ggml_backend_dev_get) X(ggml_backend_dev_name) X(ggml_backend_dev_description) X(ggml_backend_dev_memory) \
  X(ggml_backend_dev_type) X(ggml_backend_dev_init) X(ggml_backend_dev_buffer_type)                           \
  X(ggml_backend_dev_supports_op) X(ggml_backend_dev_backend_reg) X(ggml_backend_reg_name)                    \
  X(ggml_backend_reg_get_proc_address) X(ggml_backend_free) X(ggml_backend_alloc_ctx_tensors_from_buft)       \
  X(ggml_backend_buffer_free) X(ggml_backend_buffer_clear) X(ggml_backend_buffer_set_usage)                   \
  X(ggml_backend_tensor_set) X(ggml_backend_tensor_get) X(ggml_backend_tensor_copy) X(ggml_backend_view_init) \
  X(ggml_backend_graph_compute) X(ggml_gallocr_new) X(ggml_gallocr_free) X(ggml_gallocr_reserve_n_size)       \
  X(ggml_backend_sched_new) X(ggml_backend_sched_free) X(ggml_backend_sched_reset)                            \
  X(ggml_backend_sched_reserve) X(ggml_backend_sched_set_tensor_backend) X(ggml_backend_sched_alloc_graph)    \
  X(ggml_backend_sched_graph_compute)
// clang-format on

namespace sluice::ggml {

// Inside this namespace each hides the function of its name. They are set once `named_device` has returned.
#define SLUICE_GGML_POINTER(name) \
  inline decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
SLUICE_GGML_FUNCTIONS(SLUICE_GGML_POINTER)
#undef SLUICE_GGML_POINTER

struct Device {
  DeviceInfo info;
  ggml_backend_dev_t handle = nullptr;

  bool supports(const ggml_tensor* op) const { return ggml_backend_dev_supports_op(handle, op); }
};

// Opens the library if need be. Throws Missing, or std::runtime_error if there is no such device.
Device named_device(const std::string& name);

// The two calls whose form differs between versions.
void accumulate_in_f32(ggml_tensor* flash_attention);
// The result holds the outputs and then the final states. `state` is contiguous, in any shape.
ggml_tensor* gated_delta_net(ggml_context* context, ggml_tensor* queries, ggml_tensor* keys,
                             ggml_tensor* values, ggml_tensor* decay, ggml_tensor* beta, ggml_tensor* state);

struct Free {
  void operator()(ggml_context* context) const { ggml_free(context); }
  void operator()(ggml_backend* backend) const { ggml_backend_free(backend); }
  void operator()(ggml_backend_buffer* buffer) const { ggml_backend_buffer_free(buffer); }
  void operator()(ggml_backend_sched* scheduler) const { ggml_backend_sched_free(scheduler); }
  void operator()(ggml_gallocr* allocator) const { ggml_gallocr_free(allocator); }
};

template <typename T>
using Owned = std::unique_ptr<T, Free>;

// Room for the descriptions of this many tensors and of one graph, and for no data.
Owned<ggml_context> new_context(size_t tensors);

// Memory for all the context's tensors, of which `what` tells the user. Null if it has none.
Owned<ggml_backend_buffer> allocate(ggml_context* context, const Device& device, const char* what);

}  // namespace sluice::ggml
