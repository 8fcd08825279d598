// Convolutions that keep the size, by Winograd's method, which ../winograd.py explains.
//
// The tiles of a few bands, or rows of tiles, go through at a time, so that they stay in the cache.
// Max pooling may follow in the same kernel, which then stores only a few whole outputs at a time.

enum { MOST_TERMS = 6 };  // the side of the largest transformed tile

// Equal matrices, of which each begins `step` floats after the one before.
typedef struct {
  Matrix first;
  long step;
} Stack;

INLINE Matrix layer(Stack s, long n) {
  s.first.data += n * s.step;
  return s.first;
}

// Returns the layers from `first` on, and only every `gap`-th one.
INLINE Stack layers(Stack s, long first, long gap) {
  return (Stack){layer(s, first), gap * s.step};
}

// Returns the rows of a matrix as the layers of a stack.
INLINE Stack stack_of(Matrix m) { return (Stack){some_rows(m, 0, 1), m.stride}; }

static Stack scratch_stack(long count, long rows, long columns) {
  Matrix all_layers = scratch_matrix(count, rows * columns);
  return (Stack){matrix(all_layers.data, rows, columns), all_layers.stride};
}

INLINE void combine_vectors(Matrix weights, int terms, int vectors, long count, const float *from,
                            long from_step, float *to, long to_step) {
  Vector x[MOST_TERMS][2];
  UNROLLED for (int k = 0; k < terms; k++) UNROLLED for (int j = 0; j < vectors; j++) {
    x[k][j] = load(from + k * from_step + j * LANES, count);
  }
  for (const float *w = weights.data; w != row(weights, weights.rows); w += weights.stride) {
    Vector sums[2];
    UNROLLED for (int k = 0; k < terms; k++) UNROLLED for (int j = 0; j < vectors; j++) {
      sums[j] = k ? fused(all(w[k]), x[k][j], sums[j]) : all(w[k]) * x[k][j];
    }
    UNROLLED for (int j = 0; j < vectors; j++) store(to + j * LANES, sums[j], count);
    to += to_step;
  }
}

INLINE void combine_terms(Matrix weights, int terms, Stack from, Stack to) {
  for (long i = 0, width = to.first.columns; i < to.first.rows; i++) {
    float *x = row(from.first, i), *y = row(to.first, i);
    long c = 0;
    for (; c + PANEL <= width; c += PANEL) {
      combine_vectors(weights, terms, 2, LANES, x + c, from.step, y + c, to.step);
    }
    for (; c < width; c += LANES) {
      combine_vectors(weights, terms, 1, width - c, x + c, from.step, y + c, to.step);
    }
  }
}

// Transforms along one axis: layer i of `to` is the sum of weights[i][k] times layer k of `from`.
static void combine(Matrix weights, Stack from, Stack to) {
  UNROLLED for (int terms = 1; terms <= MOST_TERMS; terms++) {
    if (terms == weights.columns) combine_terms(weights, terms, from, to);
  }
}

static Matrix transposed(Matrix m) {
  Matrix flipped = scratch_matrix(m.columns, m.rows);
  for (long i = 0; i < m.rows; i++) {
    for (long j = 0; j < m.columns; j++) row(flipped, j)[i] = row(m, i)[j];
  }
  return flipped;
}

typedef struct {
  Matrix a, g, bt;     // the transforms
  long side, pixels;   // of a transformed tile, and of the part of the output that it gives
  long down, across;   // the tiles of an image
  long images, bands;  // at a time. The bands are those of the images, or a part of one image's.
} Plan;

// `in` holds x, the kernel, and the matrices A, G and B^T.
static Plan plan_of(const Array *in) {
  Plan plan = {rows_of(in[2], 2), rows_of(in[3], 2), rows_of(in[4], 2)};
  plan.side = plan.a.rows, plan.pixels = plan.a.columns;
  plan.down = parts(in[0].shape[1], plan.pixels), plan.across = parts(in[0].shape[2], plan.pixels);
  // Wide layers take more tiles at a time, because each product reads all of their filters.
  long tiles = most(64, least(in[1].shape[2], in[1].shape[3]));
  long bands = parts(tiles, plan.across);
  plan.images = even_part(in[0].shape[0], parts(bands, plan.down));
  plan.bands = bands < plan.down ? even_part(plan.down, bands) : plan.images * plan.down;
  return plan;
}

// Returns the rows of an image from the top of a band on, as a matrix.
static Matrix band_of(Plan plan, Images x, long band) {
  long width = x.width * x.channels, top = band % plan.down * plan.pixels;
  return matrix(x.data + (band / plan.down * x.height + top) * width, x.height - top, width);
}

// Returns M d M^T for the tiles d of some bands, which are padded by `pad` pixels before each axis.
// The result has a layer for each position in a tile, and a row for each tile.
static Stack tiles_of(Plan plan, Matrix m, Images x, long pad, long first) {
  long channels = x.channels, bands = least(plan.bands, x.count * plan.down - first);
  Stack tiles = scratch_stack(plan.side * plan.side, bands * plan.across, channels);
  TEMPORARY;
  long width = plan.across * plan.pixels + plan.side;
  Matrix padded = zeroed(scratch_matrix(m.rows, width * channels));
  for (long band = 0; band < bands; band++) {
    Matrix rows = band_of(plan, x, first + band);
    long above = least(pad, x.height - rows.rows);
    rows.data -= above * rows.stride;
    combine(some_columns(m, pad - above, above + rows.rows), stack_of(rows),
            stack_of(some_columns(padded, pad * channels, rows.columns)));
    for (long i = 0; i < plan.side; i++) {
      Stack pixels = {{row(padded, i), plan.across, channels, plan.pixels * channels}, channels};
      Stack to = layers(tiles, i * plan.side, 1);
      to.first = some_rows(to.first, band * plan.across, plan.across);
      combine(m, pixels, to);
    }
  }
  return tiles;
}

// Writes A^T p A, for each tile p of the products, to the bands of y from `first` on.
static void write_outputs(Plan plan, Stack products, Images y, long first) {
  TEMPORARY;
  long channels = y.channels;
  Matrix at = transposed(plan.a);
  Matrix half_done = scratch_matrix(plan.side, plan.across * plan.pixels * channels);
  for (long band = 0; band < products.first.rows / plan.across; band++) {
    for (long i = 0; i < plan.side; i++) {
      Stack pixels = {{row(half_done, i), plan.across, channels, plan.pixels * channels}, channels};
      Stack from = layers(products, i * plan.side, 1);
      from.first = some_rows(from.first, band * plan.across, plan.across);
      combine(at, from, pixels);
    }
    Matrix rows = band_of(plan, y, first + band);
    combine(some_rows(at, 0, rows.rows), stack_of(half_done), stack_of(rows));
  }
}

// Sets `filters` to G k G^T, as the right operand of each position's product. If `is_gradient` is
// set, the kernel is mirrored and its inputs and outputs are swapped.
static void prepare_filters(Plan plan, Array kernel, bool is_gradient, bool may_round,
                            Operand *filters) {
  long size = kernel.shape[0], inputs = kernel.shape[2], outputs = kernel.shape[3];
  long terms = is_gradient ? outputs : inputs, sums = is_gradient ? inputs : outputs;
  bool rounds = may_round && gains_from_int16(plan.bands * plan.across, terms, sums);
  for (long p = 0; p < plan.side * plan.side; p++) filters[p] = scratch_panels(terms, sums, rounds);
  TEMPORARY;
  long length = terms * PANEL;
  Stack taps = scratch_stack(size * size, 1, length), half_done = scratch_stack(size, 1, length);
  Stack done = scratch_stack(plan.side, 1, length);
  for (long first = 0; first < sums; first += PANEL) {
    for (long n = 0; n < size * size; n++) {
      Matrix tap = matrix(kernel.data + n * inputs * outputs, inputs, outputs);
      float *to = layer(taps, is_gradient ? size * size - 1 - n : n).data;
      if (is_gradient) transpose_to_panel(some_rows(tap, first, PANEL), to);
      else fill_panel((Operand){to}, 0, some_columns(tap, first, PANEL));
    }
    for (long i = 0; i < plan.side; i++) {
      for (long j = 0; j < size; j++) {
        combine(some_rows(plan.g, i, 1), layers(taps, j, size), layers(half_done, j, 1));
      }
      combine(plan.g, half_done, done);
      for (long j = 0; j < plan.side; j++) {
        fill_panel(filters[i * plan.side + j], first, matrix(layer(done, j).data, terms, PANEL));
      }
    }
  }
}

// Multiplies each position's tiles by its filters, and writes the outputs from band `first` on.
static void apply_filters(Plan plan, Stack tiles, const Operand *filters, Images y, long first) {
  TEMPORARY;
  Stack products = scratch_stack(plan.side * plan.side, tiles.first.rows, y.channels);
  for (long p = 0; p < plan.side * plan.side; p++) {
    multiply_rows(layer(tiles, p), filters[p], ZEROS, layer(products, p));
  }
  write_outputs(plan, products, y, first);
}

// Writes G^T s G, mirrored, for the sums s that each position's products gave.
static void write_kernel_gradient(Plan plan, Stack sums, Array d_kernel) {
  long size = d_kernel.shape[0], length = d_kernel.size / (size * size), step = 256;
  Matrix gt = transposed(plan.g), mirrored = {row(gt, size - 1), size, plan.side, -gt.stride};
  Stack half_done = scratch_stack(plan.side * size, 1, step);
  for (long first = 0; first < length; first += step) {
    half_done.first.columns = least(step, length - first);
    Stack from = {matrix(sums.first.data + first, 1, half_done.first.columns), sums.step};
    Stack to = {matrix(d_kernel.data + first, 1, half_done.first.columns), length};
    for (long i = 0; i < plan.side; i++) {
      combine(mirrored, layers(from, i * plan.side, 1), layers(half_done, i * size, 1));
    }
    for (long j = 0; j < size; j++) {
      combine(mirrored, layers(half_done, j, size), layers(to, j, size));
    }
  }
}

// x, kernel, A, G, B^T -> y. With a second result, y is pooled, and that result holds its corners.
// The options allow int16, and give the padding before each axis.
KERNEL(winograd) {
  Plan plan = plan_of(in);
  Operand filters[MOST_TERMS * MOST_TERMS];
  prepare_filters(plan, in[1], false, options[0], filters);
  for (long image = 0; image < in[0].shape[0]; image += plan.images) {
    TEMPORARY;
    Images x = some_images(in[0], image, plan.images), result = some_images(out[0], image, x.count);
    Images y = out[1].data ? scratch_unpooled(result) : result;
    for (long first = 0; first < x.count * plan.down; first += plan.bands) {
      TEMPORARY;
      apply_filters(plan, tiles_of(plan, plan.bt, x, options[1], first), filters, y, first);
    }
    if (out[1].data) pool(y, result, some_images(out[1], image, x.count));
  }
}

// The same, dy and any corners -> the gradients of x and of the kernel. An empty one is skipped.
// The input's is dy convolved with the mirrored kernel. The same tiles of dy give the kernel's.
KERNEL(winograd_gradients) {
  Plan plan = plan_of(in);
  long positions = plan.side * plan.side, pad = in[1].shape[0] - 1 - options[1];
  Operand filters[MOST_TERMS * MOST_TERMS];
  if (out[0].data) prepare_filters(plan, in[1], true, options[0], filters);
  Stack sums = scratch_stack(positions, in[1].shape[2], in[1].shape[3]);
  for (long image = 0; image < in[0].shape[0]; image += plan.images) {
    TEMPORARY;
    Images x = some_images(in[0], image, plan.images), given = some_images(in[5], image, x.count);
    Images dy = in[6].data ? scratch_unpooled(given) : given;
    if (in[6].data) unpool(some_images(in[6], image, x.count), given, dy);
    for (long first = 0; first < x.count * plan.down; first += plan.bands) {
      TEMPORARY;
      Stack dy_tiles = tiles_of(plan, plan.bt, dy, pad, first);
      if (out[0].data) {
        apply_filters(plan, dy_tiles, filters, some_images(out[0], image, x.count), first);
      }
      if (!out[1].data) continue;
      Stack x_tiles = tiles_of(plan, plan.a, x, 0, first);
      for (long p = 0; p < positions; p++) {
        Matrix sum = layer(sums, p), start = image || first ? sum : ZEROS;
        multiply_columns(layer(x_tiles, p), layer(dy_tiles, p), options[0], start, sum);
      }
    }
  }
  if (out[1].data) write_kernel_gradient(plan, sums, out[1]);
}
