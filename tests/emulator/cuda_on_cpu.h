// What generated CUDA source needs in order to compile as C++. The instructions follow NVIDIA's
// PTX manual; `threads.cc` runs the threads.
#pragma once

struct Index { unsigned x, y; };
extern "C" {
extern Index threadIdx, blockIdx;
extern unsigned char* emulator_shared_memory;
void emulator_barrier(int line);
// Every lane of the warp offers a value. Returns all 32 of them, 32 bytes apart.
const char* emulator_gather(const void* value, unsigned long bytes);
// A barrier that tells whether any thread brought a vote.
int emulator_vote(int vote, int line);
// With no source, it writes zeros.
void emulator_copy_later(void* to, const void* from);
void emulator_end_copies();
void emulator_await_copies(unsigned long pending);
void emulator_fail(const char* why);
void emulator_require_device_memory(long long address);
}

#ifndef EMULATOR_ITSELF
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator_barrier(__LINE__)
#define __syncthreads_or(vote) emulator_vote(vote, __LINE__)
#define memcpy __builtin_memcpy

// Declared here, as <cmath> would take longer to compile than most kernels.
#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos)
UNARY(sqrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(pow) BINARY(atan2) BINARY(fmod)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

template <class T> T* eg_shared(int offset) { return (T*)(emulator_shared_memory + offset); }

template <class T> T* eg_global(long long address) {
  if (threadIdx.x == 0 && blockIdx.x == 0) emulator_require_device_memory(address);
  return (T*)address;
}

template <class To, class From> To same_bits(From x) { return __builtin_bit_cast(To, x); }
inline float eg_from_float16(short bits) { return same_bits<_Float16>(bits); }
inline short eg_to_float16(float x) { return same_bits<short>((_Float16)x); }
inline short eg_to_bfloat16(float x) {
  const unsigned bits = same_bits<unsigned>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline float from_bfloat16(short bits) { return same_bits<float>((unsigned)bits << 16); }

inline float eg_max(float a, float b) { return a != a || a > b ? a : b; }
inline float eg_rough_exp(float x) {
  const float y = exp2f(x * 1.44269504f);
  return y < 0x1p-126f ? 0 : y;
}

inline int pair_of(unsigned short first, unsigned short second) { return first | (unsigned)second << 16; }
inline int eg_pair_float16(float a, float b) { return pair_of(eg_to_float16(a), eg_to_float16(b)); }
inline int eg_pair_bfloat16(float a, float b) { return pair_of(eg_to_bfloat16(a), eg_to_bfloat16(b)); }

inline void eg_copy_later(void* to, const void* from, bool is_wanted) {
  if ((unsigned long)to % 16 || (unsigned long)from % 16) emulator_fail("cp.async needs addresses that are aligned to 16 bytes");
  emulator_copy_later(to, is_wanted ? from : nullptr);
}
#define eg_end_copies emulator_end_copies
template <int pending> void eg_await_copies() { emulator_await_copies(pending); }

// Threads only take turns at barriers and warp instructions, so these need not be atomic.
template <class T> T atomicAdd(T* at, T x) { T old = *at; *at = old + x; return old; }
template <class T> T atomicMax(T* at, T x) { T old = *at; *at = old < x ? x : old; return old; }
template <class T> T atomicMin(T* at, T x) { T old = *at; *at = x < old ? x : old; return old; }
template <class T> T atomicCAS(T* at, T expected, T x) {
  T old = *at;
  if (old == expected) *at = x;
  return old;
}

template <class T> struct Warp {
  static_assert(sizeof(T) <= 32);
  const char* values;
  explicit Warp(const T& own) : values(emulator_gather(&own, sizeof own)) {}
  const T& operator[](int lane) const { return *(const T*)(values + 32 * lane); }
};

inline int own_lane() { return threadIdx.x % 32; }

template <class T> T __shfl_xor_sync(unsigned, T x, int bits) { return Warp<T>(x)[own_lane() ^ bits]; }

// ldmatrix.x4: lanes 8q to 8q + 7 name the rows of matrix q. A lane gets two neighbours of each.
template <bool transposed> __attribute__((noinline)) void load_matrices(int* to, const short* row) {
  struct Row { short at[8]; };
  if ((unsigned long)row % 16) emulator_fail("ldmatrix needs rows that are aligned to 16 bytes");
  Warp<Row> rows(*(const Row*)row);
  const int i = own_lane() / 4, j = own_lane() % 4 * 2;
  for (int q = 0; q < 4; ++q) {
    auto element = [&](int i, int j) { return transposed ? rows[8 * q + j].at[i] : rows[8 * q + i].at[j]; };
    const short pair[2] = {element(i, j), element(i, j + 1)};
    memcpy(to + q, pair, 4);
  }
}
#define eg_load_fragment load_matrices<false>
#define eg_load_fragment_transposed load_matrices<true>

// mma.m16n8k16. With group = lane / 4 and pair = lane % 4 * 2, a lane holds:
//   of A, rows group and group + 8 at depths pair and pair + 1, and then the same 8 deeper;
//   of B, column group at depths pair and pair + 1, and then the same 8 deeper;
//   of C, rows group and group + 8 at columns pair and pair + 1.
template <float widen(short)> __attribute__((noinline)) void multiply(float* c, const int* a, const int* b) {
  struct Operands { short a[8], b[4]; } own;
  memcpy(own.a, a, sizeof own.a);
  memcpy(own.b, b, sizeof own.b);
  Warp<Operands> lanes(own);
  for (int slot = 0; slot < 4; ++slot) {
    const int row = own_lane() / 4 + slot / 2 * 8, column = own_lane() % 4 * 2 + slot % 2;
    for (int k = 0; k < 16; ++k) {
      const short left = lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2];
      const short right = lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
      c[slot] += widen(left) * widen(right);
    }
  }
}
#define eg_multiply_float16 multiply<eg_from_float16>
#define eg_multiply_bfloat16 multiply<from_bfloat16>
#endif
