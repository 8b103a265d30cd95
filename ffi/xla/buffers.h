// Checks a handler's buffers, and turns exceptions into XLA errors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/types.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlstm {

namespace ffi = ::xla::ffi;

// Runs a handler's body. No exception may cross into XLA.
template <class Body>
ffi::Error Guarded(Body body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxlstm: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxlstm: out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxlstm: ") + error.what());
  }
}

// Throws std::invalid_argument if the call has no attribute of this name and type.
template <class T>
T Attribute(ffi::Dictionary attributes, const std::string& name) {
  auto value = attributes.get<T>(name);
  if (!value.has_value()) {
    throw std::invalid_argument("the attribute " + name + " is missing or has the wrong type");
  }
  return *value;
}

ffi::DataType ToXla(Type type);

// The product of the sizes of axes [begin, end).
int64_t Count(const std::vector<int64_t>& sizes, size_t begin, size_t end);

// That of an int8 matrix of `groups` blocks of `width` columns. Throws if it is too deep.
std::vector<int64_t> Int8Shape(int64_t depth, int64_t groups, int64_t width);

// A checked buffer. It has one slice for each index of the mapped axes, or shares slices along the
// axes where its size is 1. A default one stands for an absent buffer, and its slices are null.
struct MappedBuffer {
  struct Axis {
    int64_t size;    // of the map, not of this buffer
    int64_t stride;  // in bytes; 0 where the buffer is shared
  };

  char* data = nullptr;
  std::vector<Axis> axes;  // innermost first

  // Whether this buffer is shared along every axis along which `other` is. An absent one is.
  bool IsSharedWherever(const MappedBuffer& other) const {
    for (size_t i = 0; i < std::min(axes.size(), other.axes.size()); ++i) {
      if (other.axes[i].stride == 0 && axes[i].stride != 0) return false;
    }
    return true;
  }

  template <class T = void>
  T* Slice(int64_t index) const {
    char* slice = data;
    for (const Axis& axis : axes) {
      slice += index % axis.size * axis.stride;
      index /= axis.size;
    }
    return reinterpret_cast<T*>(slice);
  }
};

// Hands out a call's buffers in order. Throws std::invalid_argument, naming the buffer, if its type
// or shape is wrong.
//
// Every buffer starts with the same number of mapped axes. Results have their full sizes, and
// arguments and summed results have either that or 1.
class BufferReader {
 public:
  using Shape = std::vector<int64_t>;

  // For a call without mapped axes.
  BufferReader(ffi::RemainingArgs args, ffi::RemainingRets results)
      : args_(args), results_(results) {}
  // The mapped axes are those of the first result, before its last `result_rank`.
  BufferReader(ffi::RemainingArgs args, ffi::RemainingRets results, size_t result_rank);

  // The number of indices that the mapped axes have together.
  int64_t slices() const;

  // The type and the unmapped sizes of an argument, for working out what to expect of the others.
  Type TypeOf(size_t index, const char* name) const;
  Type ResultTypeOf(size_t index, const char* name) const;
  Shape SizesOf(size_t index, const char* name, size_t rank) const;
  // All the sizes, in a call without mapped axes.
  Shape SizesOf(size_t index, const char* name) const;

  MappedBuffer Argument(const char* name, ffi::DataType type, const Shape& shape);
  MappedBuffer Result(const char* name, ffi::DataType type, const Shape& shape);
  // A result that is the sum over each mapped axis on which it has size 1.
  MappedBuffer SummedResult(const char* name, ffi::DataType type, const Shape& shape);

  // Throws if any buffer has not been read.
  void Finish() const;

 private:
  ffi::AnyBuffer ArgumentAt(size_t index, const char* name) const;
  ffi::AnyBuffer ResultAt(size_t index, const char* name) const;
  MappedBuffer Check(ffi::AnyBuffer buffer, const char* name, ffi::DataType type,
                     const Shape& shape, bool may_share) const;

  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  std::vector<int64_t> mapped_;
  size_t next_argument_ = 0;
  size_t next_result_ = 0;
};

// For code that reads an argument in one pass and a result in another.
constexpr auto kArgument = &BufferReader::Argument, kResult = &BufferReader::Result;

}  // namespace jaxlstm
