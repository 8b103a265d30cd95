// Compiled once for each instruction set: see ../kernels.h.
#include "cpu/simd/kernels.h"

#include "cpu/simd/loop/lines.h"

namespace jaxlstm::simd {
namespace {

// The C library's function, lane by lane. XLA does the same for those that are given to this.
template <class Function, class... Rest>
JAXLSTM_INLINE Vec ByLane(Function function, Vec x, Rest... rest) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane], rest[lane]...);
  return x;
}

JAXLSTM_INLINE Vec RoundToEven(Vec x) {
  constexpr float kWhole = 0x1p23f;  // from here on, every float is an integer
  return Abs(x) < kWhole ? WithSignOf(Abs(x) + kWhole - kWhole, x) : x;
}

// As in XLA, it saturates, and NaN becomes 0.
JAXLSTM_INLINE Ints ToInt(Vec x) {
  const Vec inside = Abs(x) < 0x1p31f ? x : Vec{};
  const Ints beyond = x > 0 ? Ints{} + INT32_MAX : x < 0 ? Ints{} + INT32_MIN : Ints{};
  return Abs(x) < 0x1p31f ? __builtin_convertvector(inside, Ints) : beyond;
}

// As in XLA, a division by 0 sets every bit, and the one that overflows gives its dividend.
template <class Integers>
JAXLSTM_INLINE Integers Divide(Integers a, Integers b) {
  const Ints overflows = ((Ints)a == INT32_MIN) & ((Ints)b == -1) & (~Integers{} < Integers{});
  return b == 0 ? ~Integers{} : a / ((b == 0) | overflows ? Integers{} + 1 : b);
}

// Threefry-2x32 with 20 rounds (Salmon and others, 2011), which is JAX's default generator.
struct Threefry {
  JAXLSTM_INLINE Threefry(Vec first_key, Vec second_key, Vec first_count, Vec second_count) {
    const Bits keys[] = {(Bits)first_key, (Bits)second_key,
                         (Bits)first_key ^ (Bits)second_key ^ 0x1bd11bda};
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    first = (Bits)first_count + keys[0], second = (Bits)second_count + keys[1];
#pragma GCC unroll 20
    for (uint32_t round = 1; round <= 20; ++round) {
      const int bits = kRotations[(round - 1) % 8];
      first += second;
      second = (second << bits | second >> (32 - bits)) ^ first;
      if (round % 4 != 0) continue;
      first += keys[round / 4 % 3], second += keys[(round / 4 + 1) % 3] + round / 4;
    }
  }

  Bits first, second;
};

template <class From, class To>
void Convert(const BoundInstruction& in, const RowTile& tile) {
  Map<From, To>(in, tile, [](Vec x) { return x; }, in.a);
}

#define JAXLSTM_CASE(name, ...) \
  case Operation::name:         \
    return __VA_ARGS__
#define JAXLSTM_CALL(name, ...) JAXLSTM_CASE(name, __VA_ARGS__(in, tile))
#define JAXLSTM_MAP_1(name, y) \
  JAXLSTM_CASE(name, Map(in, tile, [](Vec a) JAXLSTM_LAMBDA { return y; }, in.a))
#define JAXLSTM_MAP_2(name, y) \
  JAXLSTM_CASE(name, Map(in, tile, [](Vec a, Vec b) JAXLSTM_LAMBDA { return y; }, in.a, in.b))
#define JAXLSTM_MAP_3(name, y) \
  JAXLSTM_CASE(                \
      name, Map(in, tile, [](Vec a, Vec b, Vec c) JAXLSTM_LAMBDA { return y; }, in.a, in.b, in.c))
#define JAXLSTM_THREEFRY(name, y)                           \
  JAXLSTM_CASE(name, Map(                                   \
                         in, tile,                          \
                         [](auto... words) JAXLSTM_LAMBDA { \
                           const Threefry x(words...);      \
                           return y;                        \
                         },                                 \
                         in.a, in.b, in.c, in.d))
#define JAXLSTM_JOIN(name, nothing, y)                   \
  JAXLSTM_CASE(name, JoinInner(in, tile, (Vec)(nothing), \
                               [](Vec a, Vec b) JAXLSTM_LAMBDA { return (Vec)(y); }))

JAXLSTM_INLINE void RunOne(const BoundInstruction& in, const RowTile& tile) {
  switch (in.operation) {
    JAXLSTM_CALL(copy, Copy);
    JAXLSTM_CALL(widen_bfloat16, Convert<BF16, F32>);
    JAXLSTM_CALL(widen_float16, Convert<F16, F32>);
    JAXLSTM_CALL(widen_8_bits, Convert<Narrow<uint8_t>, F32>);
    JAXLSTM_CALL(widen_16_bits, Convert<Narrow<uint16_t>, F32>);
    JAXLSTM_CALL(narrow_bfloat16, Convert<F32, BF16>);
    JAXLSTM_CALL(narrow_float16, Convert<F32, F16>);
    JAXLSTM_CALL(narrow_8_bits, Convert<F32, Narrow<uint8_t>>);
    JAXLSTM_CALL(narrow_16_bits, Convert<F32, Narrow<uint16_t>>);
    JAXLSTM_MAP_1(round_to_bfloat16, a == a ? BF16::Widen(BF16::Narrow(a)) : a);
    JAXLSTM_MAP_1(round_to_float16, F16::Widen(F16::Narrow(a)));
    JAXLSTM_MAP_1(round_to_even, RoundToEven(a));
    JAXLSTM_MAP_1(to_float, __builtin_convertvector((Ints)a, Vec));
    JAXLSTM_MAP_1(to_int, ToInt(a));
    JAXLSTM_MAP_1(exp, Exp(a));
    JAXLSTM_MAP_1(expm1, Expm1(a));
    JAXLSTM_MAP_1(log, Log(a));
    JAXLSTM_MAP_1(log1p, (a > -1) & (a < kInfinity) ? Log1p(a) : Log(1 + a));
    JAXLSTM_MAP_1(tanh, Tanh(a));
    JAXLSTM_MAP_1(logistic, GateSigmoid(a));
    JAXLSTM_MAP_1(erf, Erf(a));
    JAXLSTM_MAP_1(erfc, Erfc(a));
    JAXLSTM_MAP_1(erf_inv, InverseErf(a));
    JAXLSTM_MAP_1(sqrt, SquareRoot(a));
    JAXLSTM_MAP_1(sin, ByLane([](float x) { return __builtin_sinf(x); }, a));
    JAXLSTM_MAP_1(cos, ByLane([](float x) { return __builtin_cosf(x); }, a));
    JAXLSTM_MAP_2(pow, ByLane([](float x, float y) { return __builtin_powf(x, y); }, a, b));
    JAXLSTM_MAP_2(add, a + b);
    JAXLSTM_MAP_2(sub, a - b);
    JAXLSTM_MAP_2(mul, a * b);
    JAXLSTM_MAP_2(div, a / b);
    JAXLSTM_MAP_2(max, MaxOrNan(a, b));
    JAXLSTM_MAP_2(min, MinOrNan(a, b));
    JAXLSTM_MAP_2(eq, (a == b) & 1);
    JAXLSTM_MAP_2(lt, (a < b) & 1);
    JAXLSTM_MAP_2(le, (a <= b) & 1);
    JAXLSTM_MAP_2(int_add, (Bits)a + (Bits)b);
    JAXLSTM_MAP_2(int_sub, (Bits)a - (Bits)b);
    JAXLSTM_MAP_2(int_mul, (Bits)a * (Bits)b);
    JAXLSTM_MAP_2(int_div, Divide((Ints)a, (Ints)b));
    JAXLSTM_MAP_2(unsigned_div, Divide((Bits)a, (Bits)b));
    JAXLSTM_MAP_2(int_eq, ((Ints)a == (Ints)b) & 1);
    JAXLSTM_MAP_2(int_lt, ((Ints)a < (Ints)b) & 1);
    JAXLSTM_MAP_2(bit_and, (Bits)a & (Bits)b);
    JAXLSTM_MAP_2(bit_or, (Bits)a | (Bits)b);
    JAXLSTM_MAP_2(bit_xor, (Bits)a ^ (Bits)b);
    JAXLSTM_MAP_2(shift_left, (Bits)b < 32 ? (Bits)a << ((Bits)b & 31) : Bits{});
    JAXLSTM_MAP_2(shift_right_logical, (Bits)b < 32 ? (Bits)a >> ((Bits)b & 31) : Bits{});
    JAXLSTM_MAP_2(shift_right_arithmetic, (Ints)a >> ((Bits)b < 32 ? (Ints)b : Ints{} + 31));
    JAXLSTM_MAP_3(select, (Ints)a == 0 ? b : c);  // in the order of lax.select_n
    JAXLSTM_MAP_3(add_add, a + b + c);
    JAXLSTM_MAP_3(mul_add, a * b + c);
    JAXLSTM_MAP_3(mul_mul, a * b * c);
    JAXLSTM_THREEFRY(threefry_first, x.first);
    JAXLSTM_THREEFRY(threefry_second, x.second);
    JAXLSTM_THREEFRY(threefry_xor, x.first ^ x.second);
    JAXLSTM_CALL(dot_inner, DotInner);
    JAXLSTM_JOIN(max_inner, Splat(-kInfinity), MaxOrNan(a, b));
    JAXLSTM_CALL(argmax_inner, ArgmaxInner);
    JAXLSTM_JOIN(int_sum_inner, Ints{}, (Bits)a + (Bits)b);
    JAXLSTM_JOIN(int_max_inner, Ints{} + INT32_MIN, (Ints)a > (Ints)b ? a : b);
    JAXLSTM_CALL(dot_outer, DotOuter);
    JAXLSTM_CALL(look_up, LookUp);
    case Operation::product:
    case Operation::transposed_product:
    case Operation::int8_product:
    case Operation::sum_of_outer_products:
    case Operation::sum_of_rows:
      return;  // these span rows, so the runner gives them to gemm/
  }
}

void RunInstructions(const BoundInstruction* first, const BoundInstruction* last, RowTile tile) {
  for (; first != last; ++first) RunOne(*first, tile);
}

}  // namespace

// A constant, so that no code of this instruction set runs when the module is loaded.
constexpr LoopKernels JAXLSTM_INSTRUCTION_SET::kLoop{RunInstructions};

}  // namespace jaxlstm::simd
