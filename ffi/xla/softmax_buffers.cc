#include "xla/softmax_buffers.h"

namespace jaxlstm {
namespace {

class SoftmaxReader : public BufferReader {
 public:
  SoftmaxReader(ffi::RemainingArgs args, ffi::RemainingRets results, const char* first)
      : BufferReader(args, results), arguments_(args.size()), sizes_(SizesOf(0, first)) {}

  void* Array(decltype(&BufferReader::Argument) next, const char* name, ffi::DataType type) {
    return (this->*next)(name, type, sizes_).data;
  }

  // Reads the arguments that follow the first `read`.
  SoftmaxSetup Setup(size_t read, Type x_type, Type y_type, bool log, int64_t axis) {
    const int64_t depth = SizesOf(read, "scale").size(), rank = sizes_.size();
    if (axis < depth || axis >= rank) {
      throw std::invalid_argument("axis must be among those that follow the axes of scale");
    }
    const Shape mapped(sizes_.begin(), sizes_.begin() + depth);
    const float* scale = Argument("scale", ffi::F32, mapped).Slice<float>(0);
    const void* mask = arguments_ > read + 1 ? Array(kArgument, "mask", ffi::PRED) : nullptr;
    return {Count(sizes_, 0, depth),
            Count(sizes_, depth, axis),
            sizes_[axis],
            Count(sizes_, axis + 1, rank),
            x_type,
            y_type,
            log,
            scale,
            static_cast<const uint8_t*>(mask)};
  }

 private:
  size_t arguments_;
  Shape sizes_;
};

class CrossEntropyReader : public BufferReader {
 public:
  CrossEntropyReader(ffi::RemainingArgs args, ffi::RemainingRets results, float smoothing)
      : BufferReader(args, results), rows(SizesOf(1, "labels")) {
    const int64_t width = SizesOf(0, "logits", rows.size() + 1).back();
    const Type type = TypeOf(0, "logits");
    setup = {Count(rows, 0, rows.size()),
             width,
             type,
             smoothing,
             Argument("logits", ToXla(type), RowsOf(width)).data,
             Argument("labels", ffi::S32, rows).Slice<int32_t>(0)};
  }

  Shape RowsOf(int64_t width) const {
    Shape shape = rows;
    shape.push_back(width);
    return shape;
  }

  const Shape rows;
  CrossEntropySetup setup;
};

}  // namespace

SoftmaxForward ReadSoftmaxForward(ffi::RemainingArgs args, ffi::RemainingRets results, bool log,
                                  int64_t axis) {
  SoftmaxReader r(args, results, "x");
  const Type x = r.TypeOf(0, "x"), y = r.ResultTypeOf(0, "y");
  const void* input = r.Array(kArgument, "x", ToXla(x));
  const SoftmaxForward call{r.Setup(1, x, y, log, axis), input, r.Array(kResult, "y", ToXla(y))};
  r.Finish();
  return call;
}

SoftmaxBackward ReadSoftmaxBackward(ffi::RemainingArgs args, ffi::RemainingRets results, bool log,
                                    int64_t axis) {
  SoftmaxReader r(args, results, "y");
  const Type x = r.ResultTypeOf(0, "dx"), y = r.TypeOf(0, "y");
  const void* output = r.Array(kArgument, "y", ToXla(y));
  const void* dy = r.Array(kArgument, "dy", ToXla(y));
  const SoftmaxBackward call{r.Setup(2, x, y, log, axis), output, dy,
                             r.Array(kResult, "dx", ToXla(x))};
  r.Finish();
  return call;
}

CrossEntropyForward ReadCrossEntropyForward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                            float smoothing) {
  CrossEntropyReader r(args, results, smoothing);
  const CrossEntropySetup& s = r.setup;
  const CrossEntropyForward call{
      s, r.Result("loss", ffi::F32, r.rows).Slice<float>(0),
      r.Result("log-sum-exp", ffi::F32, r.RowsOf(2)).Slice<LogSumExp>(0)};
  r.Finish();
  return call;
}

CrossEntropyBackward ReadCrossEntropyBackward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                              float smoothing) {
  CrossEntropyReader r(args, results, smoothing);
  const CrossEntropySetup& s = r.setup;
  const CrossEntropyBackward call{
      s, r.Argument("log-sum-exp", ffi::F32, r.RowsOf(2)).Slice<LogSumExp>(0),
      r.Argument("dloss", ffi::F32, r.rows).Slice<float>(0),
      r.Result("dlogits", ToXla(s.type), r.RowsOf(s.width)).data};
  r.Finish();
  return call;
}

}  // namespace jaxlstm
