// A dense layer's products with operands that are rounded to int8. They err by 1% to 2%.
//
// One instruction multiplies twice as many int8 as int16. A long sum is cut into blocks, each with
// its own scale, and a word holds one term from each quarter of a block. The instruction takes its
// left operand as unsigned. So 128 is added to that operand, and the sums start at minus what this
// adds to them.

#define EACH_QUARTER UNROLLED for (int q = 0; q < 4; q++)

typedef uint32_t Words __attribute__((vector_size(sizeof(Vector))));

// Whether a layer takes int8. Rounding must pay, and its widths must fill whole vectors of words.
INLINE bool takes_int8(Precision allowed, long rows, long inputs, long outputs) {
  bool fills_vectors = inputs % 64 == 0 && outputs % 64 == 0;
  return allowed == INT8 && fills_vectors && gains_from_int16(rows, inputs, outputs);
}

// Returns four vectors of terms as words of unsigned bytes. The constant adds 128 to each byte,
// and takes away what is left of 1.5 * 2^23.
INLINE Words as_bytes(const Vector terms[4], Vector factor) {
  Words words = (Words){0} + (0x80808080 - 0x8b400000);
  EACH_QUARTER words += (Words)fused(terms[q], factor, all(0x1.8p23f)) << 8 * q;
  return words;
}

// An `Extent` gathers how large a block's terms are, in each lane, and gives the block's scale.
#ifdef VNNI

// The sums are int32 and cannot overflow, so a block's largest term becomes 127.
enum { BLOCK = 256 };

typedef struct {
  Integers peak;  // as an integer, which puts NaN above every number
} Extent;

INLINE void include(Extent *extent, Vector term, int quarter) {
  extent->peak = (Integers)SIMD(max_epi32)((Bits)extent->peak, (Bits)absolute(term));
}

// Sets one lane of `to` to the extent of all lanes of `from`.
INLINE void merge_lanes(Extent from, Extent *to, int lane) {
  to->peak[lane] = max_of_integers((Bits)from.peak);
}

INLINE Vector block_scale(Extent extent, bool is_right) {
  return (Vector)extent.peak * (1 / 127.f) + 1e-30f;
}

INLINE Bits negated(Bits sums) { return SIMD(sub_epi32)((Bits){0}, sums); }

#else

// Each half of a block is summed in an int16. So the lengths of the halves are limited to 127 on
// the left and 240 on the right, and a right term to 64, so that no pair of products saturates.
enum { BLOCK = 128 };

typedef struct {
  Vector squares[2], peak;
} Extent;

INLINE void include(Extent *extent, Vector term, int quarter) {
  extent->squares[quarter / 2] += term * term;
  extent->peak = SIMD(max_ps)(extent->peak, absolute(term));
}

INLINE void merge_lanes(Extent from, Extent *to, int lane) {  // of a left operand, so no peak
  UNROLLED for (int half = 0; half < 2; half++) to->squares[half][lane] = sum_of(from.squares[half]);
}

INLINE Vector block_scale(Extent extent, bool is_right) {
  Vector first = extent.squares[0], second = extent.squares[1];
  Vector length = SIMD(sqrt_ps)(SIMD(max_ps)(first, second) + 0 * first + 1e-30f);  // keeps NaN
  return is_right ? (Vector)SIMD(max_ps)(extent.peak / 64, length / 240) : length / 127;
}

INLINE Bits negated(Bits sums) { return SIMD(sub_epi16)((Bits){0}, sums); }

#endif

// Returns a left operand that sums along each row of a block.
static Operand left_rows_in_int8(Matrix m) {
  long quarter = m.columns / 4;
  Matrix words = scratch_matrix(m.rows, quarter);
  float *scales = scratch(parts(m.rows, LANES) * sizeof(Vector));
  for (long top = 0; top < m.rows; top += LANES) {
    Extent of_rows = {0};
    float factors[LANES];
    for (long i = top; i < least(top + LANES, m.rows); i++) {
      Extent extent = {0};
      EACH_VECTOR(quarter) EACH_QUARTER {
        include(&extent, load(row(m, i) + q * quarter + c, LANES), q);
      }
      merge_lanes(extent, &of_rows, i - top);
    }
    Vector scale = block_scale(of_rows, false);
    store(scales + top, scale, LANES), store(factors, 1 / scale, LANES);
    for (long i = top; i < least(top + LANES, m.rows); i++) EACH_VECTOR(quarter) {
      Vector terms[4];
      EACH_QUARTER terms[q] = load(row(m, i) + q * quarter + c, LANES);
      store(row(words, i) + c, (Vector)as_bytes(terms, all(factors[i - top])), LANES);
    }
  }
  return (Operand){words.data, quarter, words.stride, 1, false, scales};
}

static Operand scratch_panels_in_int8(long terms, long sums, bool is_right) {
  Operand packed = scratch_panels(parts(terms, 2), sums, true);
  packed.starts = is_right ? scratch(sums * sizeof(float)) : NULL;
  return packed;
}

// Loads row i of each quarter of a block, from column c on. A short last quarter ends in zeros.
INLINE void load_quarters(Matrix m, long i, long c, Vector terms[4]) {
  long quarter = parts(m.rows, 4);
  EACH_QUARTER terms[q] = load(row(m, q * quarter + i) + c, q * quarter + i < m.rows ? LANES : 0);
}

// Fills the panels from the sum `first` on with the columns of a block. It reads along the rows.
static void fill_panels_in_int8(Operand to, long first, Matrix m) {
  TEMPORARY;
  struct {
    Extent extent;
    Vector factor;
    Bits added;  // by the offsets
  } *sums = memset(scratch(m.columns / LANES * sizeof *sums), 0, m.columns / LANES * sizeof *sums);
  Vector terms[4];
  for (long i = 0; i < to.words; i++) for (long j = 0; j < m.columns / LANES; j++) {
    load_quarters(m, i, j * LANES, terms);
    EACH_QUARTER include(&sums[j].extent, terms[q], q);
  }
  for (long j = 0; j < m.columns / LANES; j++) {
    Vector scale = block_scale(sums[j].extent, to.starts);
    store(to.scales + first + j * LANES, scale, LANES), sums[j].factor = 1 / scale;
  }
  const Words offsets = (Words){0} + 0x80808080;
  for (long i = 0; i < to.words; i++) for (unsigned long j = 0; j < m.columns / LANES; j++) {
    load_quarters(m, i, j * LANES, terms);
    Words words = as_bytes(terms, sums[j].factor);
    if (to.starts) {
      words ^= offsets;
      sums[j].added = add_products(sums[j].added, (Bits)offsets, (Bits)words, INT8);
    }
    float *panel = to.data + first * to.words + j / 2 * to.across;
    store(panel + i * PANEL + j % 2 * LANES, (Vector)words, LANES);
  }
  for (long j = 0; to.starts && j < m.columns / LANES; j++) {
    store(to.starts + first + j * LANES, (Vector)negated(sums[j].added), LANES);
  }
}

// Returns an operand that sums down each column of a block.
static Operand columns_in_int8(Matrix m, bool is_right) {
  Operand packed = scratch_panels_in_int8(m.rows, m.columns, is_right);
  fill_panels_in_int8(packed, 0, m);
  return packed;
}

// Returns a right operand that sums along each row of a block.
static Operand right_rows_in_int8(Matrix m) {
  Operand packed = scratch_panels_in_int8(m.columns, m.rows, true);
  TEMPORARY;
  Matrix turned = matrix(scratch(m.columns * PANEL * sizeof(float)), m.columns, PANEL);
  for (long j = 0; j < m.rows; j += PANEL) {
    transpose_to_panel(some_rows(m, j, PANEL), turned.data);
    fill_panels_in_int8(packed, j, turned);
  }
  return packed;
}

// Sets y to start + x kernel, or to start + x kernel^T. `start` is ZEROS or has a stride of 0.
static void multiply_rows_in_int8(Matrix x, Matrix kernel, bool transposes, Matrix start,
                                  Matrix y) {
  Operand *blocks = scratch(parts(x.columns, BLOCK) * sizeof(Operand));
  for (long k = 0; k < x.columns; k += BLOCK) {
    blocks[k / BLOCK] = transposes ? right_rows_in_int8(some_columns(kernel, k, BLOCK))
                                   : columns_in_int8(some_rows(kernel, k, BLOCK), true);
  }
  for (long top = 0, step = 8 * STRIP; top < x.rows; top += step) {
    Matrix part = some_rows(y, top, step);
    for (long k = 0; k < x.columns; k += BLOCK) {
      TEMPORARY;
      Operand left = left_rows_in_int8(some_columns(some_rows(x, top, step), k, BLOCK));
      multiply(left, blocks[k / BLOCK], k ? part : start, part);
    }
  }
}

// Sets y to x^T dy.
static void multiply_columns_in_int8(Matrix x, Matrix dy, Matrix y) {
  for (long top = 0, step = even_part(x.rows, BLOCK); top < x.rows; top += step) {
    TEMPORARY;
    Operand left = columns_in_int8(some_rows(x, top, step), false);
    multiply(left, columns_in_int8(some_rows(dy, top, step), true), top ? y : ZEROS, y);
  }
}
