// Matrix products, in float32 or with operands that are rounded to integers.
//
// One instruction multiplies twice as many int16 as float32. For that, each row or column that is
// summed over is scaled to the length LENGTH and rounded. By the Cauchy-Schwarz inequality no sum
// then overflows int32. Up to 10,000 terms, the typical error is below that of bfloat16.
//
// A word is one float32, or two int16: a term of the sum's first half, and one of its second half.
// int8.h prepares operands with four int8 in a word, which are multiplied here too.

typedef enum { FLOAT32, INT16, INT8 } Precision;

enum { STRIP = 6, PANEL = 2 * LANES };  // the rows and columns of the sums that registers hold
static const float LENGTH = 32000;

// A matrix that is ready to be multiplied. Its "sums" are the rows of a left operand, or the
// columns of a right one. A right operand is always in panels.
typedef struct {
  float *data;
  long words;          // in each sum
  long across, along;  // the steps from one sum to the next, and from one word to the next
  bool in_panels;      // whether PANEL sums lie side by side. `across` then goes to the next panel.
  float *scales;       // what each sum's integers are worth, or NULL for float32
  float *starts;       // the words that a right operand's sums start from, or NULL if not int8
} Operand;

// Whether rounding a product's operands saves more time than it takes.
INLINE bool gains_from_int16(long rows, long terms, long columns) {
  return least(terms, least(rows, columns)) >= 32;
}

// Returns two vectors of terms as words. Adding 1.5 * 2^23 leaves an integer in the low bits.
INLINE Vector as_words(Vector first, Vector second, Vector factor) {
  Integers low = (Integers)fused(first, factor, all(0x1.8p23f));
  Integers high = (Integers)fused(second, factor, all(0x1.8p23f));
  return (Vector)((low & 0xffff) | (high << 16));
}

INLINE Vector scale_of(Vector squares) { return SIMD(sqrt_ps)(squares + 1e-30f) * (1 / LENGTH); }

// Returns a left operand that sums along each row of `m`.
static Operand left_rows(Matrix m, bool rounds) {
  if (!rounds) return (Operand){m.data, m.columns, m.stride, 1};
  long half = parts(m.columns, 2), rest = m.columns - half;
  Matrix words = scratch_matrix(m.rows, half);
  float *scales = scratch(parts(m.rows, LANES) * sizeof(Vector));
  for (long top = 0; top < m.rows; top += LANES) {
    float squares[LANES] = {0}, factors[LANES];
    for (long i = top; i < least(top + LANES, m.rows); i++) {
      Vector first = all(0), second = all(0);
      EACH_VECTOR(half) {
        Vector a = load(row(m, i) + c, n), b = load(row(m, i) + half + c, rest - c);
        first = fused(a, a, first), second = fused(b, b, second);
      }
      squares[i - top] = sum_of(first + second);
    }
    Vector scale = scale_of(load(squares, LANES));
    store(scales + top, scale, LANES), store(factors, 1 / scale, LANES);
    for (long i = top; i < least(top + LANES, m.rows); i++) {
      Vector factor = all(factors[i - top]);
      EACH_VECTOR(half) {
        Vector a = load(row(m, i) + c, n), b = load(row(m, i) + half + c, rest - c);
        store(row(words, i) + c, as_words(a, b, factor), LANES);
      }
    }
  }
  return (Operand){words.data, half, words.stride, 1, false, scales};
}

static Operand scratch_panels(long terms, long sums, bool rounds) {
  long words = rounds ? parts(terms, 2) : terms, padded = parts(sums, PANEL) * PANEL;
  float *data = scratch(words * padded * sizeof(float));
  float *scales = rounds ? scratch(padded * sizeof(float)) : NULL;
  return (Operand){data, words, words * PANEL, PANEL, true, scales};
}

// `fill_panel`, which is inlined once for a full panel, so that its loads need no checks.
INLINE void fill_panel_with(Matrix m, long columns, float *panel, float *scales) {
  long half = parts(m.rows, 2), rest = m.rows - half;
#define TERM(i, j) load(row(m, i) + j * LANES, columns - j * LANES)
#define BOTH_VECTORS UNROLLED for (int j = 0; j < 2; j++)
  if (!scales) {
    for (long i = 0; i < m.rows; i++) BOTH_VECTORS {
      store(panel + i * PANEL + j * LANES, TERM(i, j), LANES);
    }
    return;
  }
  Vector first[2] = {0}, second[2] = {0}, factors[2];
  for (long i = 0; i < half; i++) BOTH_VECTORS {
    Vector a = TERM(i, j), b = i < rest ? TERM(half + i, j) : all(0);
    first[j] = fused(a, a, first[j]), second[j] = fused(b, b, second[j]);
  }
  BOTH_VECTORS {
    Vector scale = scale_of(first[j] + second[j]);
    store(scales + j * LANES, scale, LANES), factors[j] = 1 / scale;
  }
  for (long i = 0; i < half; i++) BOTH_VECTORS {
    Vector words = as_words(TERM(i, j), i < rest ? TERM(half + i, j) : all(0), factors[j]);
    store(panel + i * PANEL + j * LANES, words, LANES);
  }
}

// Fills the panel whose first sum is `first` from the columns of `m`, which are at most PANEL.
static void fill_panel(Operand to, long first, Matrix m) {
  float *panel = to.data + first * to.words, *scales = to.scales ? to.scales + first : NULL;
  if (m.columns == PANEL) fill_panel_with(m, PANEL, panel, scales);
  else fill_panel_with(m, m.columns, panel, scales);
}

// Returns a right operand that sums down each column of `m`.
static Operand right_columns(Matrix m, bool rounds) {
  Operand packed = scratch_panels(m.rows, m.columns, rounds);
  for (long j = 0; j < m.columns; j += PANEL) fill_panel(packed, j, some_columns(m, j, PANEL));
  return packed;
}

// Returns a left operand that sums down each column. A short float32 matrix is read in place.
static Operand left_columns(Matrix m, bool rounds) {
  return rounds || m.rows > 64 ? right_columns(m, rounds) : (Operand){m.data, m.rows, 1, m.stride};
}

// Writes the transpose of up to PANEL rows to a panel, and fills it up with zeros.
static void transpose_to_panel(Matrix m, float *panel) {
  for (long top = 0; top < PANEL; top += LANES) EACH_VECTOR(m.columns) {
    Vector block[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
      block[i] = top + i < m.rows ? load(row(m, top + i) + c, n) : all(0);
    }
    UNROLLED for (int round = 1; round < LANES; round *= 2) {  // of perfect shuffles
      UNROLLED for (int i = 0; i < LANES / 2; i++) {
        interleave(block[i], block[i + LANES / 2], next + 2 * i);
      }
      UNROLLED for (int i = 0; i < LANES; i++) block[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (i < n) store(panel + (c + i) * PANEL + top, block[i], LANES);
    }
  }
}

// Returns a right operand that sums along each row of `m`.
static Operand right_rows(Matrix m, bool rounds) {
  Operand packed = scratch_panels(m.columns, m.rows, rounds);
  for (long j = 0; j < m.rows; j += PANEL) {
    TEMPORARY;
    Matrix part = some_rows(m, j, PANEL);
    Operand rows = left_rows(part, rounds);
    Matrix words = {rows.data, part.rows, rows.words, rows.across};
    transpose_to_panel(words, packed.data + j * packed.words);
    for (long c = 0; rounds && c < PANEL; c += LANES) {
      store(packed.scales + j + c, load(rows.scales + c, part.rows - c), LANES);
    }
  }
  return packed;
}

// VNNI's instructions multiply the integers of two words, and add all the products to an int32.
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#elif !defined(__AVX512BW__) && defined(__AVXVNNI__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

// Returns `sums` plus the products of a's and b's integers.
INLINE Bits add_products(Bits sums, Bits a, Bits b, Precision precision) {
#ifdef VNNI
  return precision == INT8 ? VNNI(dpbusd)(sums, a, b) : VNNI(dpwssd)(sums, a, b);
#else
  if (precision == INT8) return SIMD(add_epi16)(sums, SIMD(maddubs_epi16)(a, b));
  return SIMD(add_epi32)(sums, SIMD(madd_epi16)(a, b));
#endif
}

// Returns such sums as int32. Without VNNI, a word of int8's sums holds two int16.
INLINE Integers widened(Bits sums, Precision precision) {
#ifndef VNNI
  if (precision == INT8) return (Integers)SIMD(madd_epi16)(sums, SIMD(set1_epi16)(1));
#endif
  return (Integers)sums;
}

// The part of a product that one strip of the left operand gives.
typedef struct {
  const float *sums[STRIP];  // the last one is repeated where the strip is ragged
  long along, words;
  const float *scales;
  Matrix start, y;
} Strip;

// Computes the strip's sums with the panel that begins at `column`.
INLINE void multiply_panel(const Strip *a, const Operand *b, long column, int rows, int vectors,
                           Precision precision) {
#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
  Vector floats[STRIP][2];
  Integers integers[STRIP][2];
  EACH_SUM floats[i][j] = all(0), integers[i][j] = (Integers){0};
  if (precision == INT8) EACH_SUM {
    integers[i][j] = (Integers)load(b->starts + column + j * LANES, LANES);
  }
  const float *right = b->data + column * a->words, *end = right + a->words * PANEL;
  _Pragma("GCC unroll 1") for (long k = 0; right != end; k += a->along, right += PANEL) EACH_SUM {
    Vector x = all(a->sums[i][k]), w = load(right + j * LANES, LANES);
    if (precision == FLOAT32) floats[i][j] = fused(x, w, floats[i][j]);
    else integers[i][j] = (Integers)add_products((Bits)integers[i][j], (Bits)x, (Bits)w, precision);
  }
  Matrix start = a->start, y = a->y;
  if (precision != FLOAT32) EACH_SUM {
    Vector sum = __builtin_convertvector(widened((Bits)integers[i][j], precision), Vector);
    floats[i][j] = sum * a->scales[i] * load(b->scales + column + j * LANES, LANES);
  }
  if (y.rows >= rows && y.columns - column >= vectors * LANES) {
    if (start.data) EACH_SUM floats[i][j] += load(row(start, i) + column + j * LANES, LANES);
    EACH_SUM store(row(y, i) + column + j * LANES, floats[i][j], LANES);
    return;
  }
  float ragged[STRIP][PANEL];
  EACH_SUM store(ragged[i] + j * LANES, floats[i][j], LANES);
  for (long i = 0; i < least(rows, y.rows); i++) EACH_VECTOR(least(PANEL, y.columns - column)) {
    Vector before = start.data ? load(row(start, i) + column + c, n) : all(0);
    store(row(y, i) + column + c, before + load(ragged[i] + c, LANES), n);
  }
}

INLINE void multiply_panels(Strip a, const Operand *b, long column, long end, int rows,
                            Precision precision) {
  for (; end - column > LANES; column += PANEL) multiply_panel(&a, b, column, rows, 2, precision);
  if (column < end) multiply_panel(&a, b, column, rows, 1, precision);
}

INLINE void multiply_strip(Strip a, const Operand *b, long column, long end, Precision precision) {
  if (a.y.rows > 4) multiply_panels(a, b, column, end, STRIP, precision);
  else multiply_panels(a, b, column, end, 4, precision);
}

static const Matrix ZEROS;

// Sets y to start + a b. `start` may be ZEROS, y itself, or one row with a stride of 0.
static void multiply(Operand a, Operand b, Matrix start, Matrix y) {
  long block = PANEL * parts(32768, b.across);  // the columns of b that stay in the cache
  for (long column = 0; column < y.columns; column += block) {
    long end = least(column + block, y.columns);
    for (long top = 0; top < y.rows; top += STRIP) {
      float scales[STRIP];
      Strip strip = {{0}, a.along, a.words, scales, start, some_rows(y, top, STRIP)};
      if (start.data) strip.start.data = row(start, top);
      UNROLLED for (int i = 0; i < STRIP; i++) {
        unsigned long n = least(top + i, y.rows - 1);
        strip.sums[i] = a.data + (a.in_panels ? n / PANEL * a.across + n % PANEL : n * a.across);
        scales[i] = a.scales ? a.scales[n] : 1;
      }
      if (b.starts) multiply_strip(strip, &b, column, end, INT8);
      else if (b.scales) multiply_strip(strip, &b, column, end, INT16);
      else multiply_strip(strip, &b, column, end, FLOAT32);
    }
  }
}

// Sets y to start + x b, for a prepared right operand. `start` is ZEROS or has a stride of 0.
static void multiply_rows(Matrix x, Operand b, Matrix start, Matrix y) {
  for (long top = 0, step = 16 * STRIP; top < x.rows; top += step) {
    TEMPORARY;
    multiply(left_rows(some_rows(x, top, step), b.scales), b, start, some_rows(y, top, step));
  }
}

// Sets y to start + x^T dy, which is the gradient of a product's right operand.
static void multiply_columns(Matrix x, Matrix dy, bool may_round, Matrix start, Matrix y) {
  bool rounds = may_round && gains_from_int16(x.columns, x.rows, dy.columns);
  for (long top = 0, step = even_part(x.rows, 256); top < x.rows; top += step) {
    TEMPORARY;
    Operand left = left_columns(some_rows(x, top, step), rounds);
    multiply(left, right_columns(some_rows(dy, top, step), rounds), top ? y : start, y);
  }
}
