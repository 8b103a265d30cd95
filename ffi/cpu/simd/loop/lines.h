// How each form of instruction walks through a tile of rows. kernels.cc gives them their
// arithmetic.
#pragma once

#include "cpu/simd/isa/functions.h"
#include "cpu/simd/loop/kernels.h"

namespace jaxlstm::simd {
namespace {

// Narrow integers, and booleans, which are bytes. Widening fills with zeros, and narrowing cuts.
template <class Integer>
struct Narrow {
  using Element = Integer;
};

template <class T>
constexpr bool kIsNarrow = false;
template <class Integer>
constexpr bool kIsNarrow<Narrow<Integer>> = true;

template <class T>
JAXLSTM_INLINE Vec LoadAs(const void* line, int64_t at, int count = kLanes) {
  if constexpr (sizeof(typename T::Element) == 1) {
    return (Vec)LoadBytes(static_cast<const uint8_t*>(line) + at, count);
  } else if constexpr (kIsNarrow<T>) {
    return (Vec)((Bits)Load<BF16>(line, at, count) >> 16);
  } else {
    return Load<T>(line, at, count);
  }
}

template <class T>
JAXLSTM_INLINE void StoreAs(Vec v, void* line, int64_t at, int count = kLanes) {
  if constexpr (kIsNarrow<T>) {
    using Element = typename T::Element;
    typedef Element Elements __attribute__((vector_size(kLanes * sizeof(Element))));
    const Elements elements = __builtin_convertvector((Ints)v, Elements);
    __builtin_memcpy(static_cast<Element*>(line) + at, &elements, count * sizeof(Element));
  } else {
    Store<T>(v, line, at, count);
  }
}

JAXLSTM_INLINE char* Start(const Operand& operand, const RowTile& tile) {
  return operand.data + tile.step * operand.step_stride + tile.first_row * operand.tile_stride;
}

// Calls body(to, sources...) with the start of each line.
template <class Body, class... Sources>
JAXLSTM_INLINE void ForEachLine(const BoundInstruction& in, const RowTile& tile, Body body,
                                const Sources&... sources) {
  for (int64_t r = 0, rows = in.is_flat ? 1 : tile.rows; r < rows; ++r) {
    for (int64_t o = 0; o < in.outer; ++o) {
      const auto line = [&](const Operand& x) JAXLSTM_LAMBDA {
        return Start(x, tile) + r * x.row_stride + o * x.outer_stride;
      };
      body(line(in.to), line(sources)...);
    }
  }
}

JAXLSTM_INLINE int64_t LineLength(const BoundInstruction& in, const RowTile& tile) {
  return in.is_flat ? in.inner * tile.rows : in.inner;
}

constexpr int kBlock = kOverlap * kLanes;

// A line of a source. One that repeats an element reads a block of copies again and again, so that
// a single loop with no branch serves both kinds.
template <class T = F32>
class Source {
 public:
  JAXLSTM_INLINE Source(const char* line, const Operand& operand)
      : line_(line), mask_(operand.inner_stride == 0 ? 0 : -1) {
    if (mask_ != 0) return;
    typename T::Element element;
    __builtin_memcpy(&element, line, sizeof element);
    for (int i = 0; i < kBlock; ++i) copies_[i] = element;
    line_ = copies_;
  }

  // Vector `vector` of those that start at element `at`.
  JAXLSTM_INLINE Vec Read(int64_t at, int vector = 0, int count = kLanes) const {
    return LoadAs<T>(line_, (at & mask_) + vector * kLanes, count);
  }

 private:
  const void* line_;
  const int64_t mask_;
  alignas(Vec) typename T::Element copies_[kBlock];
};

template <class To, class Function, class... Sources>
JAXLSTM_INLINE void MapLine(char* to, int64_t length, Function f, const Sources&... sources) {
  int64_t at = 0;
  for (; at + kBlock <= length; at += kBlock) {
    Overlap([&](int v) JAXLSTM_LAMBDA { return (Vec)f(sources.Read(at, v)...); },
            [&](int v, Vec y) JAXLSTM_LAMBDA { StoreAs<To>(y, to, at + v * kLanes); });
  }
  for (; at < length; at += kLanes) {
    // No result overwrites a source, so the last vector may overlap the one before it.
    if (length >= kLanes) at = Least(at, length - kLanes);
    const int count = LanesUpTo(at, length);
    StoreAs<To>((Vec)f(sources.Read(at, 0, count)...), to, at, count);
  }
}

template <class From = F32, class To = F32, class Function, class... Operands>
__attribute__((noinline)) void Map(const BoundInstruction& in, const RowTile& tile, Function f,
                                   const Operands&... operands) {
  const int64_t length = LineLength(in, tile);
  const auto map_line = [&](char* to, auto... lines) JAXLSTM_LAMBDA {
    MapLine<To>(to, length, f, Source<From>(lines, operands)...);
  };
  ForEachLine(in, tile, map_line, operands...);
}

JAXLSTM_INLINE void CopyLine(char* to, int64_t to_stride, const char* from, int64_t from_stride,
                             int64_t length) {
  if (to_stride == sizeof(float) && from_stride == sizeof(float) && length >= kLanes) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < length - kLanes; at += kLanes) Store(Load(from, at), to, at);
    return Store(Load(from, length - kLanes), to, length - kLanes);
  }
  for (int64_t i = 0; i < length; ++i) {
    __builtin_memcpy(to + i * to_stride, from + i * from_stride, sizeof(float));
  }
}

void Copy(const BoundInstruction& in, const RowTile& tile) {
  if (in.to.inner_stride == sizeof(float) && in.a.inner_stride == 0) {
    return Map(in, tile, [](Vec x) { return x; }, in.a);
  }
  const int64_t length = LineLength(in, tile);
  ForEachLine(
      in, tile,
      [&](char* to, const char* a) {
        CopyLine(to, in.to.inner_stride, a, in.a.inner_stride, length);
      },
      in.a);
}

void LookUp(const BoundInstruction& in, const RowTile& tile) {
  ForEachLine(
      in, tile,
      [&](char* to, const char* a, const char* b) {
        int32_t index;
        __builtin_memcpy(&index, b, sizeof index);
        const int64_t entry = index < 0 ? 0 : Least<int64_t>(index, in.depth - 1);
        CopyLine(to, in.to.inner_stride, a + entry * in.stride, in.a.inner_stride, in.inner);
      },
      in.a, in.b);
}

// Joins the lanes in pairs, then those in pairs, and so on.
template <int kApart = kLanes / 2, class Join>
JAXLSTM_INLINE Vec AcrossLanes(Vec v, Join join) {
  Vec other;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) other[lane] = v[lane ^ kApart];
  if constexpr (kApart > 1) return AcrossLanes<kApart / 2>(join(v, other), join);
  return join(v, other);
}

// Joins term(at, vector, count) over a line. `nothing` changes no result that it is joined with.
template <class Term, class Join>
JAXLSTM_INLINE Vec ReduceLine(int64_t length, Vec nothing, Term term, Join join) {
  Vec parts[kOverlap];
  for (Vec& part : parts) part = nothing;
  int64_t at = 0;
  for (; at + kBlock <= length; at += kBlock) {
#pragma GCC unroll 4
    for (int v = 0; v < kOverlap; ++v) parts[v] = join(parts[v], term(at, v, kLanes));
  }
  Vec all = join(join(parts[0], parts[1]), join(parts[2], parts[3]));
  for (; at < length; at += kLanes) {
    const int count = LanesUpTo(at, length);
    all = join(all, LaneIndices() < count ? term(at, 0, count) : nothing);
  }
  return AcrossLanes(all, join);
}

constexpr auto MaxOrNan = [](Vec a, Vec b) JAXLSTM_LAMBDA { return a == a ? Larger(a, b) : a; };
constexpr auto MinOrNan = [](Vec a, Vec b) JAXLSTM_LAMBDA { return a == a ? Smaller(a, b) : a; };

void DotInner(const BoundInstruction& in, const RowTile& tile) {
  ForEachLine(
      in, tile,
      [&](char* to, const char* left, const char* right) {
        const Source<> a(left, in.a), b(right, in.b);
        const auto term = [&](auto... where)
                              JAXLSTM_LAMBDA { return a.Read(where...) * b.Read(where...); };
        *reinterpret_cast<float*>(to) =
            ReduceLine(in.inner, Vec{}, term, [](Vec x, Vec y) { return x + y; })[0];
      },
      in.a, in.b);
}

template <class Join>
JAXLSTM_INLINE Vec JoinLine(const BoundInstruction& in, const char* line, Vec nothing, Join join) {
  const Source<> a(line, in.a);
  const auto term = [&](auto... where) JAXLSTM_LAMBDA { return a.Read(where...); };
  return ReduceLine(in.inner, nothing, term, join);
}

template <class Join>
__attribute__((noinline)) void JoinInner(const BoundInstruction& in, const RowTile& tile,
                                         Vec nothing, Join join) {
  const auto join_line = [&](char* to, const char* a) JAXLSTM_LAMBDA {
    const int32_t word = ((Ints)JoinLine(in, a, nothing, join))[0];
    __builtin_memcpy(to, &word, sizeof word);
  };
  ForEachLine(in, tile, join_line, in.a);
}

// The first NaN if there is one, and otherwise the first of the largest.
void ArgmaxInner(const BoundInstruction& in, const RowTile& tile) {
  ForEachLine(
      in, tile,
      [&](char* to, const char* a) {
        const float largest = JoinLine(in, a, Splat(-kInfinity), MaxOrNan)[0];
        int32_t index = 0;
        for (; index + 1 < in.inner; ++index) {
          const float x = *reinterpret_cast<const float*>(a + index * in.a.inner_stride);
          if (x == largest || x != x) break;
        }
        __builtin_memcpy(to, &index, sizeof index);
      },
      in.a);
}

// Keeps kVectors sums in registers while all the lines pass. The last has `count` lanes.
template <int kVectors>
JAXLSTM_INLINE void DotColumns(const BoundInstruction& in, char* to, const char* a, const char* b,
                               int64_t at, int count) {
  const auto read = [=](const char* line, const Operand& operand, int v) JAXLSTM_LAMBDA {
    if (operand.inner_stride == 0) return Splat(*reinterpret_cast<const float*>(line));
    return Load(line, at + v * kLanes, count);
  };
  Vec sums[kVectors] = {};
  for (int64_t o = 0; o < in.outer; ++o) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      sums[v] +=
          read(a + o * in.a.outer_stride, in.a, v) * read(b + o * in.b.outer_stride, in.b, v);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) Store(sums[v], to, at + v * kLanes, count);
}

void DotOuter(const BoundInstruction& in, const RowTile& tile) {
  for (int64_t r = 0; r < tile.rows; ++r) {
    const auto row = [&](const Operand& x) { return Start(x, tile) + r * x.row_stride; };
    char *const to = row(in.to), *const a = row(in.a), *const b = row(in.b);
    int64_t at = 0;
    for (; at + kBlock <= in.inner; at += kBlock) DotColumns<kOverlap>(in, to, a, b, at, kLanes);
    for (; at < in.inner; at += kLanes) DotColumns<1>(in, to, a, b, at, LanesUpTo(at, in.inner));
  }
}

}  // namespace
}  // namespace jaxlstm::simd
