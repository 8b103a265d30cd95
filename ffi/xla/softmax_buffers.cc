#include "xla/softmax_buffers.h"

namespace jaxlstm {
namespace {

class SoftmaxReader : public BufferReader {
 public:
  SoftmaxReader(ffi::RemainingArgs args, ffi::RemainingRets results, const char* first)
      : BufferReader(args, results), arguments_(args.size()), n_(SizesOf(0, first, 4)) {}

  void* Array(decltype(&BufferReader::Argument) next, const char* name, ffi::DataType type) {
    return (this->*next)(name, type, {n_[0], n_[1], n_[2], n_[3]}).data;
  }

  // Reads the arguments that follow the first `read`.
  SoftmaxSetup Setup(size_t read, Type x_type, Type y_type, bool log) {
    const float* scale = Argument("scale", ffi::F32, {n_[0]}).Slice<float>(0);
    const void* mask = arguments_ > read + 1 ? Array(kArgument, "mask", ffi::PRED) : nullptr;
    return {
        n_[0], n_[1], n_[2], n_[3], x_type, y_type, log, scale, static_cast<const uint8_t*>(mask)};
  }

 private:
  size_t arguments_;
  ffi::Span<const int64_t> n_;
};

CrossEntropySetup ReadSetup(BufferReader& r, float smoothing) {
  const auto sizes = r.SizesOf(0, "logits", 2);
  const Type type = r.TypeOf(0, "logits");
  return {sizes[0],
          sizes[1],
          type,
          smoothing,
          r.Argument("logits", ToXla(type), {sizes[0], sizes[1]}).data,
          r.Argument("labels", ffi::S32, {sizes[0]}).Slice<int32_t>(0)};
}

}  // namespace

SoftmaxForward ReadSoftmaxForward(ffi::RemainingArgs args, ffi::RemainingRets results, bool log) {
  SoftmaxReader r(args, results, "x");
  const Type x = r.TypeOf(0, "x"), y = r.ResultTypeOf(0, "y");
  const void* input = r.Array(kArgument, "x", ToXla(x));
  const SoftmaxForward call{r.Setup(1, x, y, log), input, r.Array(kResult, "y", ToXla(y))};
  r.Finish();
  return call;
}

SoftmaxBackward ReadSoftmaxBackward(ffi::RemainingArgs args, ffi::RemainingRets results, bool log) {
  SoftmaxReader r(args, results, "y");
  const Type x = r.ResultTypeOf(0, "dx"), y = r.TypeOf(0, "y");
  const void* output = r.Array(kArgument, "y", ToXla(y));
  const void* dy = r.Array(kArgument, "dy", ToXla(y));
  const SoftmaxBackward call{r.Setup(2, x, y, log), output, dy, r.Array(kResult, "dx", ToXla(x))};
  r.Finish();
  return call;
}

CrossEntropyForward ReadCrossEntropyForward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                            float smoothing) {
  BufferReader r(args, results);
  const CrossEntropySetup s = ReadSetup(r, smoothing);
  const CrossEntropyForward call{
      s, r.Result("loss", ffi::F32, {s.rows}).Slice<float>(0),
      r.Result("log-sum-exp", ffi::F32, {s.rows, 2}).Slice<LogSumExp>(0)};
  r.Finish();
  return call;
}

CrossEntropyBackward ReadCrossEntropyBackward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                              float smoothing) {
  BufferReader r(args, results);
  const CrossEntropySetup s = ReadSetup(r, smoothing);
  const CrossEntropyBackward call{
      s, r.Argument("log-sum-exp", ffi::F32, {s.rows, 2}).Slice<LogSumExp>(0),
      r.Argument("dloss", ffi::F32, {s.rows}).Slice<float>(0),
      r.Result("dlogits", ToXla(s.type), {s.rows, s.width}).data};
  r.Finish();
  return call;
}

}  // namespace jaxlstm
