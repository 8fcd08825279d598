// A convolution and its gradients by im2col: each window is laid out as a row of a matrix.

typedef struct {
  int64_t may_round, stride, top, left;
} Convolution;

typedef struct {
  Convolution options;
  const int64_t *x, *kernel, *y;  // their shapes
} Geometry;

// Copies the windows from `first` on into the rows of `windows`. If `is_gradient` is set, it adds
// the rows to the images instead.
INLINE void move_windows(Geometry g, float *images, long first, Matrix windows, bool is_gradient) {
  long height = g.x[1], width = g.x[2], channels = g.x[3], stride = g.options.stride;
  long image = first / g.y[2] / g.y[1], down = first / g.y[2] % g.y[1], across = first % g.y[2];
  for (long w = 0; w < windows.rows; w++) {
    long top = down * stride - g.options.top, left = across * stride - g.options.left;
    bool is_cut = top < 0 || left < 0 || top + g.kernel[0] > height || left + g.kernel[1] > width;
    if (is_cut && !is_gradient) zeroed(some_rows(windows, w, 1));
    long begin = most(0, -left), end = least(g.kernel[1], width - left);
    for (long i = most(0, -top); i < least(g.kernel[0], height - top); i++) {
      float *pixels = images + ((image * height + top + i) * width + left + begin) * channels;
      float *taps = row(windows, w) + (i * g.kernel[1] + begin) * channels;
      EACH_VECTOR((end - begin) * channels) {
        if (is_gradient) store(pixels + c, load(pixels + c, n) + load(taps + c, n), n);
        else store(taps + c, load(pixels + c, n), LANES);  // with zeros, which may be overwritten
      }
    }
    if (++across == g.y[2]) across = 0, down++;
    if (down == g.y[1]) down = 0, image++;
  }
}

// Returns scratch rows for windows, with room for the zeros after the last one.
static Matrix scratch_windows(long rows, long terms) {
  return some_columns(scratch_matrix(rows, terms + LANES), 0, terms);
}

// x [images, height, width, inputs], kernel [rows, columns, inputs, outputs] -> y
KERNEL(convolve) {
  Geometry g = {*(const Convolution *)options, in[0].shape, in[1].shape, out[0].shape};
  Matrix kernel = rows_of(in[1], 4), y = rows_of(out[0], 4);
  bool rounds = g.options.may_round && gains_from_int16(y.rows, kernel.rows, y.columns);
  Operand right = right_columns(kernel, rounds);
  for (long top = 0, step = 16 * STRIP; top < y.rows; top += step) {
    TEMPORARY;
    Matrix part = some_rows(y, top, step), windows = scratch_windows(part.rows, kernel.rows);
    move_windows(g, in[0].data, top, windows, false);
    multiply_rows(windows, right, ZEROS, part);
  }
}

// x, kernel, dy -> the gradients of x and of the kernel. Either may be empty, and is then skipped.
KERNEL(convolution_gradients) {
  Geometry g = {*(const Convolution *)options, in[0].shape, in[1].shape, in[2].shape};
  Matrix kernel = rows_of(in[1], 4), dy = rows_of(in[2], 4), d_kernel = kernel;
  d_kernel.data = out[1].data;
  bool rounds = g.options.may_round && gains_from_int16(dy.rows, dy.columns, kernel.rows);
  Operand right = right_rows(kernel, rounds);
  if (out[0].data) zeroed(rows_of(out[0], 4));
  for (long top = 0, step = 32 * STRIP; top < dy.rows; top += step) {
    TEMPORARY;
    Matrix part = some_rows(dy, top, step), windows = scratch_windows(part.rows, kernel.rows);
    if (d_kernel.data) {
      move_windows(g, in[0].data, top, windows, false);
      multiply_columns(windows, part, g.options.may_round, top ? d_kernel : ZEROS, d_kernel);
    }
    if (out[0].data) {
      multiply_rows(part, right, ZEROS, windows);
      move_windows(g, out[0].data, top, windows, true);
    }
  }
}
