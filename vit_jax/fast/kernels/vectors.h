// Vectors of floats, with AVX-512 or else AVX2, and views of matrices and of images.

#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long parts(long size, long part) { return (size + part - 1) / part; }

// Returns the size of the fewest equal parts that are no larger than `limit`.
INLINE long even_part(long size, long limit) { return parts(size, parts(size, limit)); }

#ifdef __AVX512BW__
#define SIMD(name) _mm512_##name
typedef float Vector __attribute__((vector_size(64)));
typedef __m512i Bits;
enum { LANES = 16 };

INLINE Vector load_some(const float *p, int count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, p);
}
INLINE void store_some(float *p, Vector x, int count) {
  _mm512_mask_storeu_ps(p, (1 << count) - 1, x);
}
INLINE float sum_of(Vector x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of(Vector x) { return _mm512_reduce_max_ps(x); }
INLINE int max_of_integers(Bits x) { return _mm512_reduce_max_epi32(x); }
INLINE void interleave(Vector a, Vector b, Vector to[2]) {
  Bits order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  to[0] = _mm512_permutex2var_ps(a, order, b);
  to[1] = _mm512_permutex2var_ps(a, _mm512_add_epi32(order, _mm512_set1_epi32(8)), b);
}
#else
#define SIMD(name) _mm256_##name
typedef float Vector __attribute__((vector_size(32)));
typedef __m256i Bits;
enum { LANES = 8 };

INLINE Bits first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
INLINE Vector load_some(const float *p, int count) {
  return _mm256_maskload_ps(p, first_lanes(count));
}
INLINE void store_some(float *p, Vector x, int count) {
  _mm256_maskstore_ps(p, first_lanes(count), x);
}
INLINE float sum_of(Vector x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2));
  return x[0] + x[1];
}
INLINE float max_of(Vector x) {
  x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
  x = _mm256_max_ps(x, _mm256_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2)));
  return x[0] > x[1] ? x[0] : x[1];
}
INLINE int max_of_integers(Bits x) {
  x = _mm256_max_epi32(x, _mm256_permute2x128_si256(x, x, 1));
  x = _mm256_max_epi32(x, _mm256_shuffle_epi32(x, _MM_SHUFFLE(1, 0, 3, 2)));
  return most(_mm256_extract_epi32(x, 0), _mm256_extract_epi32(x, 1));
}
INLINE void interleave(Vector a, Vector b, Vector to[2]) {
  Vector low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  to[0] = _mm256_permute2f128_ps(low, high, 0x20), to[1] = _mm256_permute2f128_ps(low, high, 0x31);
}
#endif

typedef int32_t Integers __attribute__((vector_size(sizeof(Vector))));

INLINE Vector all(float x) { return SIMD(set1_ps)(x); }
INLINE Vector fused(Vector a, Vector b, Vector c) { return SIMD(fmadd_ps)(a, b, c); }  // a b + c
INLINE Vector absolute(Vector x) { return (Vector)((Integers)x & INT32_MAX); }

// `load` and `store` touch at most `count` floats. The other lanes load as zero.
INLINE Vector load(const float *p, long count) {
  if (__builtin_expect(count >= LANES, 1)) return SIMD(loadu_ps)(p);
  return count > 0 ? load_some(p, count) : all(0);
}

INLINE void store(float *p, Vector x, long count) {
  if (__builtin_expect(count >= LANES, 1)) SIMD(storeu_ps)(p, x);
  else if (count > 0) store_some(p, x, count);
}

// Loops over a row of floats. `c` is a vector's place, and `n` counts the floats from there on.
#define EACH_VECTOR(width) for (long c = 0, n = (width); n > 0; c += LANES, n -= LANES)

INLINE Vector where(Integers condition, Vector x, Vector otherwise) {
  return (Vector)(((Integers)x & condition) | ((Integers)otherwise & ~condition));
}

// Returns x with `value` in the lanes from `count` on.
INLINE Vector filled(Vector x, long count, float value) {
  static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return count >= LANES ? x : where(load(lanes, LANES) < all(count), x, all(value));
}

// Returns e^x for x below 88, as 2^n e^r with a Taylor series for the remainder r. NaN stays NaN.
INLINE Vector exponential(Vector x) {
  x = SIMD(max_ps)(all(-87), x);
  Integers n = (Integers)SIMD(cvtps_epi32)(x * 1.44269504f);
  Vector r = x - __builtin_convertvector(n, Vector) * 0.693147181f;
  Vector tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
  return (1 + r * (1 + r * (0.5f + r * tail))) * (Vector)((n + 127) << 23);
}

typedef struct {
  float *data;
  long rows, columns;
  long stride;  // from one row to the next
} Matrix;

INLINE Matrix matrix(float *data, long rows, long columns) {
  return (Matrix){data, rows, columns, columns};
}

// Returns an array's last axis as the columns of a matrix.
INLINE Matrix rows_of(Array x, int rank) {
  return matrix(x.data, x.data ? x.size / x.shape[rank - 1] : 0, x.shape[rank - 1]);
}

INLINE float *row(Matrix m, long i) { return m.data + i * m.stride; }

// These return up to `count` of the rows or columns, from `first` on.
INLINE Matrix some_rows(Matrix m, long first, long count) {
  return (Matrix){row(m, first), least(count, m.rows - first), m.columns, m.stride};
}

INLINE Matrix some_columns(Matrix m, long first, long count) {
  return (Matrix){m.data + first, m.rows, least(count, m.columns - first), m.stride};
}

// Returns a length in whole cache lines. An odd count of them spreads rows over the cache.
INLINE long in_odd_lines(long floats) { return (parts(floats, 16) | 1) * 16; }

static Matrix scratch_matrix(long rows, long columns) {
  long stride = in_odd_lines(columns);
  return (Matrix){scratch(rows * stride * sizeof(float)), rows, columns, stride};
}

static Matrix zeroed(Matrix m) {
  memset(m.data, 0, m.rows * m.stride * sizeof(float));
  return m;
}

typedef struct {
  float *data;
  long count, height, width, channels;
} Images;

INLINE Images images_of(Array x) {
  return (Images){x.data, x.shape[0], x.shape[1], x.shape[2], x.shape[3]};
}

// Returns up to `count` of an array's images, from `first` on.
INLINE Images some_images(Array x, long first, long count) {
  Images some = images_of(x);
  some.data += first * some.height * some.width * some.channels;
  some.count = least(count, some.count - first);
  return some;
}
