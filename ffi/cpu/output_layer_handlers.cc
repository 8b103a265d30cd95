// The output layer's two targets. jaxlstm/_cross_entropy/fused.py is the other side.
//
//   forward    x, kernel, bias, labels[, class_weights][, dloss]
//                  -> loss, log-sum-exp[, logits][, dx][, dkernel][, dbias]
//   backward   x, kernel, bias, labels[, class_weights], dloss, log-sum-exp, logits
//                  -> [dx][, dkernel][, dbias]
//
// An attribute, has_<name>, says whether each buffer in brackets is there. The bias, the class
// weights and dbias are [G, V], and dbias has the G of the bias. A backward pass without dkernel
// does not read x, which may then have no rows.
#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/rows/output_layer.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

// One call for each index of the mapped axes.
std::vector<OutputLayer> Read(ffi::RemainingArgs args, ffi::RemainingRets results,
                              ffi::Dictionary attributes, bool is_forward) {
  const auto has = [&](const std::string& name) {
    return Attribute<bool>(attributes, "has_" + name);
  };
  BufferReader r(args, results, /*result_rank=*/is_forward ? 1 : 2);
  OutputLayer call{};
  call.type = r.TypeOf(0, "x");
  const int64_t rows = call.rows = r.SizesOf(3, "labels", 1)[0];
  const int64_t inputs = call.inputs = r.SizesOf(0, "x", 2)[1];
  const int64_t classes = call.classes = r.SizesOf(2, "bias", 2)[1];
  call.transposed = Attribute<bool>(attributes, "transposed");
  call.smoothing = Attribute<float>(attributes, "smoothing");
  call.z_loss = Attribute<float>(attributes, "z_loss");
  call.soft_cap = Attribute<float>(attributes, "soft_cap");
  call.most_rows = Attribute<int64_t>(attributes, "most_rows");
  if (inputs == 0 || classes == 0 || call.most_rows < 1) {
    throw std::invalid_argument("the kernel must not be empty, and most_rows must be at least 1");
  }
  if (!has("dloss") && (!is_forward || has("dx") || has("dkernel") || has("dbias"))) {
    throw std::invalid_argument("gradients need dloss");
  }
  if (!is_forward && !has("logits")) throw std::invalid_argument("a backward pass needs logits");
  call.dbias.groups = call.bias.groups = r.SizesOf(2, "bias", 2)[0];
  if (has("class_weights")) call.class_weights.groups = r.SizesOf(4, "class_weights", 2)[0];
  for (int64_t groups : {call.bias.groups, call.class_weights.groups}) {
    if (groups < 1 || rows % groups != 0) {
      throw std::invalid_argument("the groups of a bias or of class weights must divide the rows");
    }
  }

  using Shape = BufferReader::Shape;
  const auto optional = [&](auto read, const char* name, const Shape& shape) {
    return has(name) ? (r.*read)(name, ffi::F32, shape) : MappedBuffer{};
  };
  const Shape matrix = call.transposed ? Shape{classes, inputs} : Shape{inputs, classes};
  const auto residual = is_forward ? kResult : kArgument;
  const bool lacks_x = !is_forward && !has("dkernel") && r.SizesOf(0, "x", 2)[0] == 0;
  const MappedBuffer x = r.Argument("x", ToXla(call.type), {lacks_x ? 0 : rows, inputs});
  const MappedBuffer kernel = r.Argument("kernel", ToXla(call.type), matrix);
  const MappedBuffer bias = r.Argument("bias", ffi::F32, {call.bias.groups, classes});
  const MappedBuffer labels = r.Argument("labels", ffi::S32, {rows});
  const MappedBuffer class_weights =
      optional(kArgument, "class_weights", {call.class_weights.groups, classes});
  const MappedBuffer dloss = optional(kArgument, "dloss", {rows});
  const MappedBuffer loss = is_forward ? r.Result("loss", ffi::F32, {rows}) : MappedBuffer{};
  const MappedBuffer saved = (r.*residual)("log-sum-exp", ffi::F32, {rows, 2});
  const MappedBuffer logits = optional(residual, "logits", {rows, classes});
  const MappedBuffer dx = optional(kResult, "dx", {rows, inputs});
  const MappedBuffer dkernel = optional(kResult, "dkernel", matrix);
  const MappedBuffer dbias = optional(kResult, "dbias", {call.dbias.groups, classes});
  r.Finish();

  std::vector<OutputLayer> calls;
  for (int64_t i = 0; i < r.slices(); ++i) {
    call.x = lacks_x ? nullptr : x.Slice(i);
    call.kernel = kernel.Slice(i);
    call.bias.data = bias.Slice<float>(i);
    call.labels = labels.Slice<int32_t>(i);
    call.class_weights.data = class_weights.Slice<float>(i);
    call.dloss = dloss.Slice<float>(i);
    call.loss = loss.Slice<float>(i);
    call.saved = saved.Slice<LogSumExp>(i);
    call.logits = logits.Slice<float>(i);
    call.dx = dx.Slice<float>(i);
    call.dkernel = dkernel.Slice<float>(i);
    call.dbias.data = dbias.Slice<float>(i);
    calls.push_back(call);
  }
  return calls;
}

template <bool kIsForward>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  return Guarded([&] {
    simd::RunOutputLayers(simd::ActiveKernels(), Borrow(pool),
                          Read(args, results, attributes, kIsForward));
  });
}

XLA_FFI_DEFINE_HANDLER(kForward, Run<true>, BindWithPool().Attrs());
XLA_FFI_DEFINE_HANDLER(kBackward, Run<false>, BindWithPool().Attrs());

}  // namespace

std::vector<Target> OutputLayerTargets() {
  return {{"jaxlstm_simd_linear_cross_entropy_forward", kForward},
          {"jaxlstm_simd_linear_cross_entropy_backward", kBackward}};
}

}  // namespace jaxlstm
