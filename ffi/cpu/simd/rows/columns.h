// Walks and reduces an axis that runs down a block of neighbouring columns, one column to a lane.
//
// That is how an inner axis lies in memory. Narrow rows are transposed into this form too, because
// a row that has a vector to itself leaves most lanes idle and has to be reduced across them.
#pragma once

#include "cpu/simd/isa/functions.h"
#include "cpu/simd/isa/transpose.h"
#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

// A value for each column of a block.
using PerColumn = Vec[kMostColumnVectors];

// Where one vector of a block lies.
struct Place {
  int vector;     // which of the block's vectors of columns it is in
  int64_t entry;  // its index along the axis
  int64_t at;     // the index of its first element in the array
  int lanes;
};

// A *whole* block has no mask and no partial vector. Its loops then have no branches, and compute
// several terms at a time, which lets the core overlap them.
template <bool kIsWhole>
struct ColumnsOf {
  int64_t start;
  int64_t length, stride;  // of the axis
  int64_t columns;         // at most kMostColumnVectors vectors of them
  const uint8_t* mask;     // or null

  JAXLSTM_INLINE bool IsWhole() const { return !mask && columns % kLanes == 0; }
  JAXLSTM_INLINE ColumnsOf<true> AsWhole() const { return {start, length, stride, columns, mask}; }

  JAXLSTM_INLINE int vectors() const { return (columns + kLanes - 1) / kLanes; }

  JAXLSTM_INLINE Place At(int vector, int64_t entry) const {
    const int64_t column = vector * kLanes;
    const int lanes = kIsWhole ? kLanes : LanesUpTo(column, columns);
    return {vector, entry, start + entry * stride + column, lanes};
  }

  // How far ahead to prefetch. A core does not foresee the jump from one entry's columns to the
  // next's.
  JAXLSTM_INLINE int64_t ToNextSweep() const { return kSweep * stride; }
  JAXLSTM_INLINE int64_t ToNextBlock() const {
    return columns < stride ? columns : length * stride;
  }

  // `value` in the lanes that are not masked, and `otherwise` in the rest.
  JAXLSTM_INLINE Vec Keep(Vec value, Place place, float otherwise) const {
    if (kIsWhole || !mask) return value;
    return LoadBytes(mask + place.at, place.lanes) != 0 ? value : Splat(otherwise);
  }

  template <class T, class Term>
  JAXLSTM_INLINE void Write(void* array, Term term) const {
    for (int64_t entry = 0; entry < length; ++entry) {
      for (int vector = 0; vector < vectors(); ++vector) {
        const Place place = At(vector, entry);
        Store<T>(term(place), array, place.at, place.lanes);
      }
    }
  }

  template <class Term>
  JAXLSTM_INLINE void Sum(PerColumn& result, Term term) const {
    Reduce(result, 0, term, kUnchanged, kAdd);
  }

  // NaN may be passed over.
  template <class Term>
  JAXLSTM_INLINE void Largest(PerColumn& result, Term term) const {
    Reduce(result, -kInfinity, term, kUnchanged,
           [](Vec a, Vec b) JAXLSTM_LAMBDA { return Larger(b, a); });
  }

  // The sum of exp(term), less 1, where the largest term is 0. The largest power so far is held
  // back, and in the end that is the 1. So a sum that is close to 1 keeps all the digits of the
  // rest. Calls see(place, exp(term)).
  template <class Term, class See>
  JAXLSTM_INLINE void SumOfOthers(PerColumn& result, Term term, See see) const {
    PerColumn held;
    for (int v = 0; v < vectors(); ++v) held[v] = Vec{};
    const auto smaller = [&](Place place, Vec power) JAXLSTM_LAMBDA {
      see(place, power);
      const Vec before = held[place.vector];
      held[place.vector] = Larger(power, before);
      return Smaller(before, power);
    };
    Reduce(
        result, 0, [&](Place place) JAXLSTM_LAMBDA { return ExpOfNegative(term(place)); }, smaller,
        kAdd);
  }

 private:
  static constexpr int64_t kRun = 128;

  // A sweep across the block takes this many entries of each column, with their sum in a register.
  // It reads that many streams of memory, which is as many as one set of the cache can hold.
  static constexpr int64_t kSweep = 8;

  static constexpr auto kUnchanged = [](Place, Vec value) JAXLSTM_LAMBDA { return value; };
  static constexpr auto kAdd = [](Vec a, Vec b) JAXLSTM_LAMBDA { return a + b; };

  // Combines use(place, term(place)) down each column. Only `use` may write to the arrays. Long
  // runs are reduced apart, which keeps sums accurate.
  template <class Term, class Use, class Combine>
  JAXLSTM_INLINE void Reduce(PerColumn& result, float identity, Term term, Use use,
                             Combine combine) const {
    for (int v = 0; v < vectors(); ++v) result[v] = Splat(identity);
    for (int64_t begin = 0; begin < length; begin += kRun) {
      const int64_t end = Least(begin + kRun, length);
      PerColumn run;
      for (int64_t first = begin; first < end; first += kSweep) {
        const int64_t last = Least(first + kSweep, end);
        for (int v = 0; v < vectors(); ++v) {
          Vec so_far = first == begin ? Splat(identity) : run[v];
          int64_t entry = first;
          for (; kIsWhole && entry + kOverlap <= last; entry += kOverlap) {
            Overlap([&](int i) JAXLSTM_LAMBDA { return term(At(v, entry + i)); },
                    [&](int i, Vec value)
                        JAXLSTM_LAMBDA { so_far = combine(so_far, use(At(v, entry + i), value)); });
          }
          for (; entry < last; ++entry) {
            so_far = combine(so_far, use(At(v, entry), term(At(v, entry))));
          }
          run[v] = so_far;
        }
      }
      for (int v = 0; v < vectors(); ++v) result[v] = combine(result[v], run[v]);
    }
  }
};

using Columns = ColumnsOf<false>;

// Rows of up to this many entries are transposed, this many at a time.
constexpr int64_t kWidestNarrowRow = kLanes + kLanes / 2;
constexpr int64_t kNarrowRows = 4 * kLanes;

// Some narrow rows as floats, with each row a column.
class TransposedRows {
 public:
  // For `rows` rows from the one numbered `first`, in arrays whose rows have `width` entries.
  TransposedRows(int64_t first, int64_t rows, int64_t width)
      : start_(first * width), rows_(rows), width_(width) {}

  float* data() { return data_; }

  // The last vector is filled up with columns of zeros.
  Columns AsColumns(const uint8_t* mask = nullptr) const {
    return {0, width_, kNarrowRows, (rows_ + kLanes - 1) / kLanes * kLanes, mask};
  }

  __attribute__((noinline)) void Read(Type type, const void* array) {
    WithType(type, [&](auto storage) JAXLSTM_LAMBDA {
      ReadWith([&](int64_t row, int64_t entry) JAXLSTM_LAMBDA {
        return Load<decltype(storage)>(array, start_ + row * width_ + entry, LanesAt(row, entry));
      });
    });
  }

  // The same from an array in which the i-th of these rows starts at start_of(i).
  template <class StartOf>
  __attribute__((noinline)) void ReadApart(Type type, const void* array, StartOf start_of) {
    int64_t starts[kNarrowRows];
    for (int64_t row = 0; row < rows_; ++row) starts[row] = start_of(row);
    WithType(type, [&](auto storage) JAXLSTM_LAMBDA {
      ReadWith([&](int64_t row, int64_t entry) JAXLSTM_LAMBDA {
        return Load<decltype(storage)>(array, starts[row] + entry, LanesUpTo(entry, width_));
      });
    });
  }

  // Returns the mask of `AsColumns`, which takes the place of the floats.
  __attribute__((noinline)) const uint8_t* ReadMask(const uint8_t* mask) {
    ReadWith([&](int64_t row, int64_t entry) JAXLSTM_LAMBDA {
      return (Vec)LoadBytes(mask + start_ + row * width_ + entry, LanesAt(row, entry));
    });
    typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
    auto* const bytes = reinterpret_cast<uint8_t*>(data_);
    const Columns block = AsColumns();
    for (int64_t entry = 0; entry < width_; ++entry) {
      for (int v = 0; v < block.vectors(); ++v) {
        const int64_t at = block.At(v, entry).at;
        const Bytes narrow = __builtin_convertvector((Ints)Load(data_, at), Bytes);
        __builtin_memcpy(bytes + at, &narrow, kLanes);
      }
    }
    return bytes;
  }

  __attribute__((noinline)) void Write(Type type, void* array) const {
    WithType(type, [&](auto storage) JAXLSTM_LAMBDA { WriteAs<decltype(storage)>(array); });
  }

 private:
  // A whole vector is quicker to move than part of one. It runs on into the next rows, so it is
  // used while those are ours.
  JAXLSTM_INLINE int LanesAt(int64_t row, int64_t entry) const {
    return row * width_ + entry + kLanes <= rows_ * width_ ? kLanes : LanesUpTo(entry, width_);
  }

  template <class Loader>
  JAXLSTM_INLINE void ReadWith(Loader load) {
    for (int64_t row = 0; row < rows_; row += kLanes) {
      for (int64_t entry = 0; entry < width_; entry += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) {
          square[r] = row + r < rows_ ? load(row + r, entry) : Vec{};
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int e = 0; e < kLanes; ++e) {
          if (entry + e < width_) Store(square[e], data_, (entry + e) * kNarrowRows + row);
        }
      }
    }
  }

  // The rows' ends are written first, so that what runs on into a later row is then overwritten.
  template <class T>
  JAXLSTM_INLINE void WriteAs(void* array) const {
    for (int64_t row = 0; row < rows_; row += kLanes) {
      for (int64_t entry = (width_ - 1) / kLanes * kLanes; entry >= 0; entry -= kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int e = 0; e < kLanes; ++e) {
          square[e] = entry + e < width_ ? Load(data_, (entry + e) * kNarrowRows + row) : Vec{};
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) {
          const int64_t at = start_ + (row + r) * width_ + entry;
          if (row + r < rows_) Store<T>(square[r], array, at, LanesAt(row + r, entry));
        }
      }
    }
  }

  const int64_t start_, rows_, width_;
  alignas(Vec) float data_[kWidestNarrowRow * kNarrowRows];
};

}  // namespace
}  // namespace jaxlstm::simd
