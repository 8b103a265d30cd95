#include "onednn/softmax.h"

#include <algorithm>
#include <stdexcept>

#include "onednn/engine.h"

namespace jaxlstm::onednn {
namespace {

constexpr int kAxis = 1;

dnnl::memory::desc LayoutOf(const SoftmaxSetup& s) {
  const bool scaled = std::any_of(s.scale, s.scale + s.models, [](float v) { return v != 1; });
  if (s.mask || scaled || s.x_type != s.y_type || s.x_type == Type::kF16) {
    throw std::invalid_argument("oneDNN's softmax takes F32 or BF16, with no mask or scale");
  }
  using Memory = dnnl::memory;
  const auto type = s.x_type == Type::kF32 ? Memory::data_type::f32 : Memory::data_type::bf16;
  return {{s.models * s.outer, s.width, s.inner}, type, Memory::format_tag::abc};
}

dnnl::algorithm AlgorithmOf(const SoftmaxSetup& s) {
  return s.log ? dnnl::algorithm::softmax_log : dnnl::algorithm::softmax_accurate;
}

dnnl::softmax_forward::primitive_desc Forward(const SoftmaxSetup& s,
                                              const dnnl::memory::desc& layout) {
  return {Engine(), dnnl::prop_kind::forward_training, AlgorithmOf(s), layout, layout, kAxis};
}

void Execute(const dnnl::primitive& primitive, const dnnl::memory::desc& layout,
             std::initializer_list<std::pair<int, const void*>> arrays) {
  std::unordered_map<int, dnnl::memory> args;
  for (const auto& [arg, data] : arrays) args[arg] = {layout, Engine(), const_cast<void*>(data)};
  dnnl::stream stream(Engine());
  primitive.execute(stream, args);
  stream.wait();
}

// `Bits` is an unsigned integer as wide as the floats. Both types begin as a float32 does.
template <class Bits>
void SpreadNan(const SoftmaxSetup& s, const Bits* y, Bits* result) {
  constexpr int kShift = 32 - 8 * sizeof(Bits);
  constexpr Bits kNan = 0x7fffffff >> kShift, kInfinity = 0x7f800000 >> kShift;
  const auto has_nan = [y](int64_t start, int64_t count, int64_t stride) {
    int found = 0;
    for (int64_t i = 0; i < count; ++i) found |= (y[start + i * stride] & kNan) > kInfinity;
    return found;
  };
  const int64_t slab = s.width * s.inner;
  for (int64_t start = 0; start < s.models * s.outer * slab; start += slab) {
    if (!has_nan(start, slab, 1)) continue;
    for (int64_t row = start; row < start + s.inner; ++row) {
      if (!has_nan(row, s.width, s.inner)) continue;
      for (int64_t i = 0; i < s.width; ++i) result[row + i * s.inner] = kNan;
    }
  }
}

// Makes a row of the result all NaN if that of y has one. oneDNN's exponential turns NaN into a
// number, so it gives the rest of such a row values that look right.
void SpreadNan(const SoftmaxSetup& s, const void* y, void* result) {
  if (s.x_type == Type::kF32) {
    SpreadNan(s, static_cast<const uint32_t*>(y), static_cast<uint32_t*>(result));
  } else {
    SpreadNan(s, static_cast<const uint16_t*>(y), static_cast<uint16_t*>(result));
  }
}

}  // namespace

void Run(const SoftmaxForward& call) {
  const auto layout = LayoutOf(call);
  Execute(dnnl::softmax_forward(Forward(call, layout)), layout,
          {{DNNL_ARG_SRC, call.x}, {DNNL_ARG_DST, call.y}});
  SpreadNan(call, call.y, call.y);
}

void Run(const SoftmaxBackward& call) {
  const auto layout = LayoutOf(call);
  const dnnl::softmax_backward::primitive_desc desc(Engine(), AlgorithmOf(call), layout, layout,
                                                    layout, kAxis, Forward(call, layout));
  Execute(dnnl::softmax_backward(desc), layout,
          {{DNNL_ARG_DST, call.y}, {DNNL_ARG_DIFF_DST, call.dy}, {DNNL_ARG_DIFF_SRC, call.dx}});
  SpreadNan(call, call.y, call.dx);
}

}  // namespace jaxlstm::onednn
