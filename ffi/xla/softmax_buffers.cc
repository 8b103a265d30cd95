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
  CrossEntropyReader(ffi::RemainingArgs args, ffi::RemainingRets results,
                     const CrossEntropyForm& form)
      : BufferReader(args, results), sizes(SizesOf(0, "logits")), rows(sizes) {
    const int64_t rank = sizes.size(), axis = rank + form.axis;
    if (axis < 0 || axis >= rank) {
      throw std::invalid_argument("axis must be one of the logits', counted from the end");
    }
    rows.erase(rows.begin() + axis);
    pairs = rows;
    pairs.push_back(2);
    setup.rows = Count(rows, 0, rows.size());
    setup.width = sizes[axis];
    setup.inner = Count(sizes, axis + 1, rank);
    setup.type = TypeOf(0, "logits");
    setup.smoothing = form.smoothing;
    setup.logits = Argument("logits", ToXla(setup.type), sizes).data;
    setup.labels = Argument("labels", ffi::S32, rows).Slice<int32_t>(0);
    if (!form.has_targets) return;
    if (TypeOf(2, "targets") != Type::kF32) setup.target_type = setup.type;
    // Their size may be 1 along one run of the axes before the classes.
    const Shape given = SizesOf(2, "targets", rank);
    int64_t begin = 0;
    while (begin < axis && given[begin] == sizes[begin]) ++begin;
    int64_t end = begin;
    Shape expected = sizes;
    while (end < axis && given[end] == 1) expected[end++] = 1;
    setup.targets = Argument("targets", ToXla(setup.target_type), expected).data;
    setup.sharers = Count(sizes, begin, end);
    setup.shared_rows = Count(rows, end, rows.size());
  }

  const Shape sizes;
  Shape rows, pairs;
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
                                            const CrossEntropyForm& form) {
  CrossEntropyReader r(args, results, form);
  CrossEntropyForward call{r.setup, r.Result("loss", ffi::F32, r.rows).Slice<float>(0), nullptr};
  if (form.has_residuals)
    call.saved = r.Result("log-sum-exp", ffi::F32, r.pairs).Slice<LogSumExp>(0);
  r.Finish();
  return call;
}

CrossEntropyBackward ReadCrossEntropyBackward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                              const CrossEntropyForm& form) {
  CrossEntropyReader r(args, results, form);
  CrossEntropyBackward call{r.setup,
                            r.Argument("log-sum-exp", ffi::F32, r.pairs).Slice<LogSumExp>(0),
                            r.Argument("dloss", ffi::F32, r.rows).Slice<float>(0),
                            r.Result("dlogits", ToXla(r.setup.type), r.sizes).data};
  if (args.size() > 4u + form.has_targets) {
    call.dlse = r.Argument("dlse", ffi::F32, r.rows).Slice<float>(0);
  }
  r.Finish();
  return call;
}

}  // namespace jaxlstm
