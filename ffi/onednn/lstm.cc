#include "onednn/lstm.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "onednn/engine.h"

namespace jaxlstm::onednn {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using DataType = dnnl::memory::data_type;

// A model has a few shapes. The bound is for programs whose shapes never repeat.
constexpr size_t kCachedPrimitives = 64;

constexpr int kGates = Lstm<NoMath>::kGates;

// Our arrays as oneDNN describes them, all in one type. Its gate order is ours.
struct Layouts {
  Layouts(const RecurrenceShape& s, DataType type) {
    const Tag sequence = s.time_major ? Tag::tnc : Tag::ntc;
    x = Desc({s.steps, s.batch, s.inputs}, type, sequence);
    y = Desc({s.steps, s.batch, s.units}, type, sequence);
    state = Desc({1, 1, s.batch, s.units}, type, Tag::ldnc);
    kernel = Desc({1, 1, s.inputs, kGates, s.units}, type, Tag::ldigo);
    recurrent_kernel = Desc({1, 1, s.units, kGates, s.units}, type, Tag::ldigo);
    bias = Desc({1, 1, kGates, s.units}, type, Tag::ldgo);
  }
  Desc x, y, state, kernel, recurrent_kernel, bias;
};

// The same array in whichever layout the primitive prefers.
Desc Any(const Desc& desc) { return {desc.get_dims(), desc.get_data_type(), Tag::any}; }

struct Primitives {
  Primitives(const RecurrenceShape& shape, bool reverse, bool training)
      : own(shape, shape.type == Type::kF32 ? DataType::f32 : DataType::bf16),
        wide(shape, DataType::f32) {
    const auto direction = reverse ? dnnl::rnn_direction::unidirectional_right2left
                                   : dnnl::rnn_direction::unidirectional_left2right;
    const auto pass =
        training ? dnnl::prop_kind::forward_training : dnnl::prop_kind::forward_inference;
    // With a scratchpad of its own, each call may run a shared primitive on any thread.
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    forward_desc = {Engine(),  pass,       direction,       Any(own.x),
                    own.state, wide.state, Any(own.kernel), Any(own.recurrent_kernel),
                    wide.bias, Any(own.y), own.state,       wide.state,
                    attributes};
    forward = dnnl::lstm_forward(forward_desc);
    if (!training) return;
    backward_desc = {
        Engine(), dnnl::prop_kind::backward, direction,
        // The forward arrays.
        forward_desc.src_layer_desc(), own.state, wide.state, Any(own.kernel),
        Any(own.recurrent_kernel), wide.bias, forward_desc.dst_layer_desc(), own.state, wide.state,
        // Their gradients.
        Any(wide.x), wide.state, wide.state, Any(wide.kernel), Any(wide.recurrent_kernel),
        wide.bias, Any(wide.y), wide.state, wide.state, forward_desc, attributes};
    backward = dnnl::lstm_backward(backward_desc);
  }

  Layouts own, wide;
  dnnl::lstm_forward::primitive_desc forward_desc;
  dnnl::lstm_backward::primitive_desc backward_desc;
  dnnl::primitive forward, backward;
};

// Keeps the most recently used.
std::shared_ptr<const Primitives> Cached(const RecurrenceShape& s, bool reverse, bool training) {
  auto key =
      std::tuple(s.steps, s.batch, s.inputs, s.units, s.time_major, s.type, reverse, training);
  static auto& entries =
      *new std::list<std::pair<decltype(key), std::shared_ptr<const Primitives>>>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = std::find_if(entries.begin(), entries.end(),
                                  [&](const auto& entry) { return entry.first == key; });
  if (found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    entries.emplace_front(key, std::make_shared<const Primitives>(s, reverse, training));
    if (entries.size() > kCachedPrimitives) entries.pop_back();
  }
  return entries.front().second;
}

// The arguments of one run of a primitive, converted to and from the forms that it wants.
class Execution {
 public:
  Execution(const dnnl::primitive& primitive, const dnnl::primitive_desc& desc)
      : primitive_(primitive), desc_(desc) {
    Temporary(DNNL_ARG_SCRATCHPAD);
  }

  void Input(int arg, const Desc& layout, const void* data) {
    dnnl::memory ours(layout, Engine(), const_cast<void*>(data));
    if (layout == Wanted(arg)) return Share(arg, ours);
    Reorder(ours, Temporary(arg));
  }

  // `zeroed` is for the outputs that oneDNN adds to.
  void Output(int arg, const Desc& layout, void* data, bool zeroed = false) {
    const dnnl::memory ours(layout, Engine(), data);
    if (layout == Wanted(arg)) {
      Share(arg, ours);
    } else {
      to_convert_.emplace_back(Temporary(arg), ours);
    }
    if (zeroed) std::memset(args_[arg].get_data_handle(), 0, Wanted(arg).get_size());
  }

  dnnl::memory Temporary(int arg) { return args_[arg] = dnnl::memory(Wanted(arg), Engine()); }
  void Share(int arg, const dnnl::memory& memory) { args_[arg] = memory; }

  void Run() {
    primitive_.execute(stream_, args_);
    for (const auto& [theirs, ours] : to_convert_) Reorder(theirs, ours);
    stream_.wait();
  }

 private:
  Desc Wanted(int arg) const { return desc_.query_md(dnnl::query::exec_arg_md, arg); }

  void Reorder(dnnl::memory from, dnnl::memory to) {
    dnnl::reorder(from, to).execute(stream_, from, to);
    stream_.wait();
  }

  const dnnl::primitive& primitive_;
  const dnnl::primitive_desc& desc_;
  dnnl::stream stream_{Engine()};
  std::unordered_map<int, dnnl::memory> args_;
  std::vector<std::pair<dnnl::memory, dnnl::memory>> to_convert_;
};

void BindInputs(Execution& run, const Primitives& p, const RecurrenceInputs& in) {
  run.Input(DNNL_ARG_SRC_LAYER, p.own.x, in.x);
  run.Input(DNNL_ARG_SRC_ITER, p.own.state, in.h);
  run.Input(DNNL_ARG_SRC_ITER_C, p.wide.state, in.c);
  run.Input(DNNL_ARG_WEIGHTS_LAYER, p.own.kernel, in.weights.kernel);
  run.Input(DNNL_ARG_WEIGHTS_ITER, p.own.recurrent_kernel, in.weights.recurrent_kernel);
  run.Input(DNNL_ARG_BIAS, p.wide.bias, in.weights.bias);
}

void CheckSupported(const RecurrenceShape& shape, const RecurrenceInputs& in) {
  if (shape.type == Type::kF16) throw std::invalid_argument("oneDNN has no F16 LSTM");
  const auto plain = [](uint8_t flags) { return flags == kLive; };
  if (!std::all_of(in.flags, in.flags + shape.steps * shape.batch, plain)) {
    throw std::invalid_argument("oneDNN has no lengths, masks or resets");
  }
}

}  // namespace

std::string Version() {
  const dnnl::version_t& version = *dnnl::version();
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." +
         std::to_string(version.patch);
}

bool HasBfloat16() {
  static const bool has = [] {
    try {
      RecurrenceShape shape{};
      shape.type = Type::kBF16;
      shape.steps = shape.batch = 2;
      shape.inputs = shape.units = shape.outputs = 8;
      shape.time_major = true;
      Primitives(shape, /*reverse=*/false, /*training=*/true);
      return true;
    } catch (const dnnl::error&) {
      return false;
    }
  }();
  return has;
}

void RunLstm(const RecurrenceShape& shape, const RecurrenceForward& call) {
  CheckSupported(shape, call.in);
  const auto p = Cached(shape, *call.in.reverse, /*training=*/false);
  Execution forward(p->forward, p->forward_desc);
  BindInputs(forward, *p, call.in);
  forward.Output(DNNL_ARG_DST_LAYER, p->own.y, call.y);
  forward.Output(DNNL_ARG_DST_ITER, p->own.state, call.h);
  forward.Output(DNNL_ARG_DST_ITER_C, p->wide.state, call.c);
  forward.Run();
}

void RunLstm(const RecurrenceShape& shape, const RecurrenceBackward& call) {
  CheckSupported(shape, call.in);
  const auto p = Cached(shape, *call.in.reverse, /*training=*/true);
  Execution backward(p->backward, p->backward_desc);
  {
    Execution forward(p->forward, p->forward_desc);
    BindInputs(forward, *p, call.in);
    for (int arg :
         {DNNL_ARG_DST_LAYER, DNNL_ARG_DST_ITER, DNNL_ARG_DST_ITER_C, DNNL_ARG_WORKSPACE}) {
      backward.Share(arg, forward.Temporary(arg));
    }
    forward.Run();
  }
  BindInputs(backward, *p, call.in);
  backward.Input(DNNL_ARG_DIFF_DST_LAYER, p->own.y, call.dy);
  backward.Input(DNNL_ARG_DIFF_DST_ITER, p->own.state, call.final_dh);
  backward.Input(DNNL_ARG_DIFF_DST_ITER_C, p->wide.state, call.final_dc);
  backward.Output(DNNL_ARG_DIFF_SRC_LAYER, p->own.x, call.dx);
  backward.Output(DNNL_ARG_DIFF_SRC_ITER, p->own.state, call.dh);
  backward.Output(DNNL_ARG_DIFF_SRC_ITER_C, p->wide.state, call.dc);
  backward.Output(DNNL_ARG_DIFF_WEIGHTS_LAYER, p->wide.kernel, call.dw.kernel, /*zeroed=*/true);
  backward.Output(DNNL_ARG_DIFF_WEIGHTS_ITER, p->wide.recurrent_kernel, call.dw.recurrent_kernel,
                  /*zeroed=*/true);
  backward.Output(DNNL_ARG_DIFF_BIAS, p->wide.bias, call.dw.bias, /*zeroed=*/true);
  backward.Run();
}

}  // namespace jaxlstm::onednn
