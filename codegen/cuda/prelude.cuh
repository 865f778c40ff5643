// What every kernel may call. It includes no header, so NVRTC needs no toolkit to compile it.

#define int64_t long long
#define uint64_t unsigned long long
#define uint unsigned int
#define ushort unsigned short
#define uchar unsigned char
#define EG_FUNCTION static __device__ __forceinline__

#ifdef __CUDACC__  // Elsewhere, whoever compiles this supplies these instructions.

extern __shared__ __align__(16) uchar eg_shared_memory[];

template <class T> EG_FUNCTION T* eg_shared(int offset) { return (T*)(eg_shared_memory + offset); }

// Tells the compiler that the address is not one of shared memory.
template <class T> EG_FUNCTION T* eg_global(int64_t address) {
  return (T*)__cvta_global_to_generic(address);
}

EG_FUNCTION float eg_from_float16(short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

#define EG_NARROW(name, type)                                    \
  EG_FUNCTION short name(float x) {                              \
    short bits;                                                  \
    asm("cvt.rn." type ".f32 %0, %1;" : "=h"(bits) : "f"(x));    \
    return bits;                                                 \
  }
EG_NARROW(eg_to_float16, "f16")
EG_NARROW(eg_to_bfloat16, "bf16")

// Two at once, as a tensor core takes them. The first is in the low bits.
#define EG_PAIR(name, type)                                                                  \
  EG_FUNCTION int name(float first, float second) {                                          \
    int bits;                                                                                \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));         \
    return bits;                                                                             \
  }
EG_PAIR(eg_pair_float16, "f16")
EG_PAIR(eg_pair_bfloat16, "bf16")

// Its error grows to 1e-5 of the result, and one below the normal numbers is zero.
EG_FUNCTION float eg_rough_exp(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f));
  return y;
}

// NaN if either is.
EG_FUNCTION float eg_max(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Starts to copy 16 bytes from global to shared memory, or to write zeros there.
EG_FUNCTION void eg_copy_later(void* to, const void* from, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"((uint)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
                 "r"(is_wanted ? 16 : 0)
               : "memory");
}

EG_FUNCTION void eg_end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last few.
template <int pending> EG_FUNCTION void eg_await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

#define EG_LOAD_FRAGMENT(name, modifier)                                                   \
  EG_FUNCTION void name(int* to, const short* row) {                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
                 : "r"((uint)__cvta_generic_to_shared(row))                                \
                 : "memory");                                                              \
  }
EG_LOAD_FRAGMENT(eg_load_fragment, "")
EG_LOAD_FRAGMENT(eg_load_fragment_transposed, ".trans")

#define EG_MULTIPLY(name, type)                                                            \
  EG_FUNCTION void name(float* c, const int* a, const int* b) {                            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "            \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                   \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));      \
  }
EG_MULTIPLY(eg_multiply_float16, "f16")
EG_MULTIPLY(eg_multiply_bfloat16, "bf16")

#endif

// One launch can run a kernel on several tables of addresses, which follow each other.
EG_FUNCTION int64_t* eg_own_table(int64_t* first, int entries) { return first + blockIdx.y * entries; }

template <class To, class From> EG_FUNCTION To eg_bitcast(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

// NaN becomes 0.
template <class T> EG_FUNCTION int64_t eg_saturate(T x) {
  const int64_t greatest = 9223372036854775807LL;
  return x != x ? 0 : x >= (T)greatest ? greatest : x <= -(T)greatest ? -greatest - 1 : (int64_t)x;
}

template <int bytes> struct EgBits;
template <> struct EgBits<2> { typedef ushort Type; };
template <> struct EgBits<4> { typedef uint Type; };
template <> struct EgBits<8> { typedef uint2 Type; };
template <> struct EgBits<16> { typedef uint4 Type; };

// One load and one store. Both addresses are multiples of the size.
template <int bytes> EG_FUNCTION void eg_copy(void* to, const void* from) {
  *(typename EgBits<bytes>::Type*)to = *(const typename EgBits<bytes>::Type*)from;
}

// The value of the lane whose number differs from this one's in the bit `distance`.
template <class T> EG_FUNCTION T eg_exchange(T x, int distance) {
  return (T)__shfl_xor_sync(0xffffffffu, +x, distance);
}

// For types that have no atomics: swaps the whole word that holds the element.
template <class T, class F> EG_FUNCTION void eg_atomic_update(T* element, F update) {
  uint* word = (uint*)((uint64_t)element & ~3ULL);
  const int shift = 8 * (int)((uint64_t)element & 3);
  const uint mask = ((1u << 8 * sizeof(T)) - 1) << shift;
  uint seen = *word, expected;
  do {
    expected = seen;
    const uint bits = (uint)(T)update((T)(expected >> shift)) << shift;
    seen = atomicCAS(word, expected, (expected & ~mask) | (bits & mask));
  } while (seen != expected);
}

template <class T, class V> EG_FUNCTION void eg_atomic_sum(T* element, V x) {
  if constexpr (sizeof(T) < 4) {
    eg_atomic_update(element, [x](T old) { return (V)(old + x); });
  } else if constexpr ((T)0.5 == 0 && sizeof(T) == 8) {
    atomicAdd((uint64_t*)element, (uint64_t)x);
  } else {
    atomicAdd(element, (T)x);
  }
}

// Stores `x` for as long as it beats what is there. A NaN beats every number.
template <class Word, class T, class F> EG_FUNCTION void eg_atomic_best(T* element, T x, F beats) {
  Word seen = eg_bitcast<Word>(*element), expected;
  do {
    expected = seen;
    const T old = eg_bitcast<T>(expected);
    if (old != old || !(x != x || beats(x, old))) return;
    seen = atomicCAS((Word*)element, expected, eg_bitcast<Word>(x));
  } while (seen != expected);
}

#define EG_ATOMIC_EXTREME(name, beats, on_integers)                                \
  template <class T, class V> EG_FUNCTION void name(T* element, V x) {             \
    if constexpr (sizeof(T) < 4) {                                                 \
      eg_atomic_update(element, [x](T old) { return (T)x beats old ? (T)x : old; }); \
    } else if constexpr ((T)0.5 == 0) {                                            \
      on_integers(element, (T)x);                                                  \
    } else if constexpr (sizeof(T) == 4) {                                         \
      eg_atomic_best<uint>(element, (T)x, [](T a, T b) { return a beats b; });     \
    } else {                                                                       \
      eg_atomic_best<uint64_t>(element, (T)x, [](T a, T b) { return a beats b; }); \
    }                                                                              \
  }
EG_ATOMIC_EXTREME(eg_atomic_max, >, atomicMax)
EG_ATOMIC_EXTREME(eg_atomic_min, <, atomicMin)
