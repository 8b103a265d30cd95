#include "xla/buffers.h"

#include <functional>
#include <numeric>
#include <sstream>

namespace jaxlstm {
namespace {

template <class... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class Sizes>
std::string Describe(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

Type FromXla(ffi::DataType found, const char* name) {
  for (Type type : {Type::kF32, Type::kBF16, Type::kF16}) {
    if (ToXla(type) == found) return type;
  }
  Refuse(name, " must be F32, BF16 or F16, but is ", found);
}

}  // namespace

ffi::DataType ToXla(Type type) {
  return type == Type::kF32 ? ffi::F32 : type == Type::kBF16 ? ffi::BF16 : ffi::F16;
}

int64_t Count(const std::vector<int64_t>& sizes, size_t begin, size_t end) {
  return std::accumulate(sizes.begin() + begin, sizes.begin() + end, int64_t{1},
                         std::multiplies<>());
}

std::vector<int64_t> Int8Shape(int64_t depth, int64_t groups, int64_t width) {
  if (depth > kMostInt8Depth) Refuse("an int8 matrix may have at most ", kMostInt8Depth, " rows");
  return {groups, CeilDiv(width, kStrip), CeilDiv(depth, kQuad), kStrip, kQuad};
}

BufferReader::BufferReader(ffi::RemainingArgs args, ffi::RemainingRets results, size_t result_rank)
    : args_(args), results_(results) {
  const auto sizes = ResultAt(0, "the first result").dimensions();
  if (sizes.size() < result_rank) {
    Refuse("the first result must have at least ", result_rank, " axes, but is ", Describe(sizes));
  }
  mapped_.assign(sizes.begin(), sizes.end() - result_rank);
}

int64_t BufferReader::slices() const { return Count(mapped_, 0, mapped_.size()); }

Type BufferReader::TypeOf(size_t index, const char* name) const {
  return FromXla(ArgumentAt(index, name).element_type(), name);
}

Type BufferReader::ResultTypeOf(size_t index, const char* name) const {
  return FromXla(ResultAt(index, name).element_type(), name);
}

BufferReader::Shape BufferReader::SizesOf(size_t index, const char* name) const {
  const auto sizes = ArgumentAt(index, name).dimensions();
  return Shape(sizes.begin(), sizes.end());
}

BufferReader::Shape BufferReader::SizesOf(size_t index, const char* name, size_t rank) const {
  const Shape sizes = SizesOf(index, name);
  if (sizes.size() != mapped_.size() + rank) {
    Refuse(name, " must have ", mapped_.size() + rank, " axes, but is ", Describe(sizes));
  }
  return Shape(sizes.end() - rank, sizes.end());
}

MappedBuffer BufferReader::Argument(const char* name, ffi::DataType type, const Shape& shape) {
  return Check(ArgumentAt(next_argument_++, name), name, type, shape, /*may_share=*/true);
}

MappedBuffer BufferReader::Result(const char* name, ffi::DataType type, const Shape& shape) {
  return Check(ResultAt(next_result_++, name), name, type, shape, /*may_share=*/false);
}

MappedBuffer BufferReader::SummedResult(const char* name, ffi::DataType type, const Shape& shape) {
  return Check(ResultAt(next_result_++, name), name, type, shape, /*may_share=*/true);
}

void BufferReader::Finish() const {
  if (next_argument_ != args_.size() || next_result_ != results_.size()) {
    Refuse("expected ", next_argument_, " arguments and ", next_result_, " results, but got ",
           args_.size(), " and ", results_.size());
  }
}

ffi::AnyBuffer BufferReader::ArgumentAt(size_t index, const char* name) const {
  auto buffer = args_.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) Refuse(name, " is missing");
  return *buffer;
}

ffi::AnyBuffer BufferReader::ResultAt(size_t index, const char* name) const {
  auto buffer = results_.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) Refuse(name, " is missing");
  return **buffer;
}

MappedBuffer BufferReader::Check(ffi::AnyBuffer buffer, const char* name, ffi::DataType type,
                                 const Shape& shape, bool may_share) const {
  if (buffer.element_type() != type) {
    Refuse(name, " must be ", type, ", but is ", buffer.element_type());
  }
  const auto sizes = buffer.dimensions();
  bool fits = sizes.size() == mapped_.size() + shape.size() &&
              std::equal(shape.begin(), shape.end(), sizes.begin() + mapped_.size());
  for (size_t i = 0; fits && i < mapped_.size(); ++i) {
    fits = sizes[i] == mapped_[i] || (may_share && sizes[i] == 1);
  }
  if (!fits) {
    Shape expected = mapped_;
    expected.insert(expected.end(), shape.begin(), shape.end());
    Refuse(name, " must be ", Describe(expected), ", but is ", Describe(sizes));
  }

  MappedBuffer result{static_cast<char*>(buffer.untyped_data()), {}};
  int64_t stride = ffi::ByteWidth(type);
  for (int64_t size : shape) stride *= size;
  for (size_t i = mapped_.size(); i-- > 0; stride *= sizes[i]) {
    result.axes.push_back({mapped_[i], sizes[i] == 1 ? 0 : stride});
  }
  return result;
}

}  // namespace jaxlstm
