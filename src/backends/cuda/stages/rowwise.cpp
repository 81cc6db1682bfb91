// The ops that kernels/rowwise.cu runs. Any op that has no lowering ends here, and is refused by name.
#include <algorithm>
#include <limits>

#include "backends/cuda/lowering.h"

namespace sluice::cuda {
namespace {

using enum RowOp::Kind;

ActivationKind kind_of(Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return ActivationKind::kSilu;
    case Activation::kGeluTanh:
      return ActivationKind::kGeluTanh;
    case Activation::kGeluErf:
      return ActivationKind::kGeluErf;
    case Activation::kRelu:
      return ActivationKind::kRelu;
    case Activation::kSigmoid:
      return ActivationKind::kSigmoid;
    case Activation::kTanh:
      return ActivationKind::kTanh;
    case Activation::kRelu2:
      return ActivationKind::kRelu2;
    case Activation::kSoftplus:
      return ActivationKind::kSoftplus;
    case Activation::kIdentity:
      return ActivationKind::kIdentity;
    case Activation::kSignedSqrt:
      return ActivationKind::kSignedSqrt;
  }
  throw Unsupported("the CUDA backend does not know this model's activation");
}

class RowLowering {
 public:
  RowLowering(Lowering& lowering, int index)
      : lowering_(lowering),
        node_(lowering.node(index)),
        index_(index),
        weights_(lowering.device().weights) {}

  void operator()(const op::Add&) { add(kAdd); }
  void operator()(const op::Scale& op) { add(kAffine, &RowOp::affine, {op.factor}); }
  void operator()(const op::Clamp& op) { add(kClamp, &RowOp::clamp, {op.low, op.high}); }
  void operator()(const op::Activate& op) { add(kActivate, &RowOp::glu, {gating_params({op.activation})}); }

  void operator()(const op::PositionScale& op) {
    add(kPositionScale, &RowOp::position_scale, {op.beta, op.period, op.offset});
  }

  void operator()(const op::Glu& op) {
    const int run = node_.width / node_.inputs[0].width;
    add(run == 1 ? kGlu : kGluByRuns, &RowOp::glu, {gating_params(op.gating), run});
  }

  void operator()(const op::Affine& op) {
    add(kAffine, [weight = weights_.add(op.weight), bias = weights_.add(op.bias)](const Launch& launch,
                                                                                  RowOp& row_op) {
      row_op.affine = {1, launch.constant(weight), launch.constant(bias)};
    });
  }

  void operator()(const op::Columns& op) {
    add(kColumns, [indices = weights_.add(op.indices)](const Launch& launch, RowOp& row_op) {
      row_op.columns = {launch.constant<int>(indices)};
    });
  }

  void operator()(const op::Concat& op) {
    const View output = lowering_.output(index_);
    for (int first = 0; const Value& input : node_.inputs) {
      RowOp place{kPlace, node_.width};
      place.place = {input.width, input.width / op.groups, first, node_.width / op.groups};
      first += input.width / op.groups;
      lowering_.add_row_op({place, {lowering_.input(input)}, output});
    }
  }

  void operator()(const op::Sum& op) {
    add(kMix, &RowOp::mix, {node_.width / op.outer, op.count, op.count, false});
  }

  void operator()(const op::MixStreams& op) {
    RowOp mix{kMix, node_.width};
    mix.mix = {node_.inputs[1].width / op.streams, op.streams, 0, true};
    lowering_.add_row_op({mix,
                          {lowering_.input(node_.inputs[1]), lowering_.input(node_.inputs[0])},
                          lowering_.output(index_)});
  }

  void operator()(const op::Sinkhorn& op) {
    if (2 * node_.width > kRowScratchFloats) lowering_.refuse("a size of " + std::to_string(op.size));
    add(kSinkhorn, &RowOp::sinkhorn, {op.size, op.iterations, op.epsilon});
  }

  void operator()(const op::Norm& op) {
    add(kNorm, [run = op.width, epsilon = op.epsilon, centre = op.centre, weight = weights_.add(op.weight),
                bias = weights_.add(op.bias)](const Launch& launch, RowOp& row_op) {
      row_op.norm = {run, epsilon, centre, launch.constant(weight), launch.constant(bias)};
    });
  }

  void operator()(const op::RopeCosSin& op) { add_cos_sin(op, {}); }

  void operator()(const op::MRope& op) {
    needs().mrope = true;
    add_cos_sin(op.angles, {op.axes.begin(), op.axes.end()});
  }

  void operator()(const op::Rope& op) {
    add(kRope, &RowOp::rope,
        {op.head_dim, node_.inputs[1].width / 2, op.pair_distance, op.first, op.interleaved});
  }

  void operator()(const op::TopKRouter& op) {
    using Scoring = RowOp::Router::Scoring;
    const int experts = node_.inputs[0].width;
    if (experts > kMaxRouterExperts)
      lowering_.refuse("more than " + std::to_string(kMaxRouterExperts) + " experts");
    const RowOp::Router router{op.scoring == op::TopKRouter::Scoring::kSoftmax   ? Scoring::kSoftmax
                               : op.scoring == op::TopKRouter::Scoring::kSigmoid ? Scoring::kSigmoid
                                                                                 : Scoring::kSqrtSoftplus,
                               experts,
                               op.top_groups == op.groups ? 1 : op.groups,
                               op.top_groups,
                               op.renormalize,
                               node_.inputs.size() > 1,
                               op.epsilon};
    add(kRouter, [router, scales = weights_.add(op.expert_scales), bias = weights_.add(op.correction_bias)](
                     const Launch& launch, RowOp& row_op) {
      row_op.router = router;
      row_op.router.expert_scales = launch.constant(scales);
      row_op.router.correction_bias = launch.constant(bias);
    });
  }

  void operator()(const op::InputEmbeds& op) {
    needs().embedding_required = true;
    add_embedding(op.first);
  }

  void operator()(const op::MergeEmbeddings&) { add_embedding(0); }

  void operator()(const op::Lora& op) {
    needs().lora = true;
    add(kLora, &RowOp::lora, {op.site, node_.inputs[1].width});
  }

  template <typename Other>
  void operator()(const Other&) {
    lowering_.refuse();
  }

 private:
  RowNeeds& needs() { return lowering_.device().row_needs[lowering_.space()]; }

  void add(RowOp::Kind kind, std::function<void(const Launch&, RowOp&)> bind = {}) {
    PlannedRowOp planned{.op = {kind, node_.width}, .bind = std::move(bind)};
    for (size_t i = 0; i < node_.inputs.size(); ++i) planned.inputs.at(i) = lowering_.input(node_.inputs[i]);
    planned.output = lowering_.output(index_);
    lowering_.add_row_op(std::move(planned));
  }

  template <typename Attributes>
  void add(RowOp::Kind kind, Attributes RowOp::* member, std::type_identity_t<Attributes> attributes) {
    add(kind, [=](const Launch&, RowOp& row_op) { row_op.*member = attributes; });
  }

  void add_cos_sin(const op::RopeCosSin& op, const std::vector<int>& axes) {
    add(kCosSin, [frequencies = weights_.add(op.frequencies), of_pairs = weights_.add(axes), scale = op.scale,
                  offset = op.position_offset](const Launch& launch, RowOp& row_op) {
      row_op.cos_sin = {launch.constant(frequencies), launch.constant<int>(of_pairs), scale, offset};
    });
  }

  void add_embedding(int first) {
    needs().embedding_width = std::max(needs().embedding_width, first + node_.width);
    add(kEmbedding, [first, values = lowering_.row_list() + 1](const Launch& launch, RowOp& row_op) {
      row_op.embedding = {first, launch.list<float>(values).header};
    });
  }

  Lowering& lowering_;
  const Node& node_;
  int index_;
  Weights& weights_;
};

}  // namespace

GatingParams gating_params(const Gating& gating) {
  constexpr float kNone = std::numeric_limits<float>::infinity();
  const ActivationKind activation = kind_of(gating.activation);
  const float limit = gating.limit;
  if (limit == 0) return {activation, kNone, kNone, kNone, 0};
  if (gating.form == Gating::Form::kClampBefore) return {activation, limit, kNone, limit, 0};
  if (gating.form == Gating::Form::kClampAfter) return {activation, kNone, limit, limit, 0};
  return {ActivationKind::kGptOss, limit, kNone, limit, 1};
}

void respace(Lowering& lowering, const View& input, const View& output, int runs, int run, int from, int to) {
  std::vector<int> indices(static_cast<size_t>(runs) * to);
  for (int i = 0; i < runs * to; ++i) indices[i] = i % to < run ? i / to * from + i % to : -1;
  lowering.add_row_op({{RowOp::Kind::kColumns, runs * to},
                       {input},
                       output,
                       [constant = lowering.device().weights.add(indices)](const Launch& launch, RowOp& op) {
                         op.columns = {launch.constant<int>(constant)};
                       }});
}

void lower_rowwise(Lowering& lowering, int index) {
  std::visit(RowLowering(lowering, index), lowering.node(index).op);
}

}  // namespace sluice::cuda
