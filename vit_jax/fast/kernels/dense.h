// A dense layer, and its gradients. The first option is the coarsest precision that is allowed.

// x [rows, inputs], kernel [inputs, outputs], optionally bias [outputs] -> x kernel + bias
// If the second option is set, the kernel is [outputs, inputs].
KERNEL(dense) {
  Matrix x = rows_of(in[0], 2), kernel = rows_of(in[1], 2), y = rows_of(out[0], 2);
  Matrix bias = {in[2].data};
  if (takes_int8(options[0], x.rows, x.columns, y.columns)) {
    multiply_rows_in_int8(x, kernel, options[1], bias, y);
  } else {
    bool rounds = options[0] && gains_from_int16(x.rows, x.columns, y.columns);
    multiply_rows(x, (options[1] ? right_rows : right_columns)(kernel, rounds), bias, y);
  }
}

// x [rows, inputs], dy [rows, outputs] -> the gradients of the kernel and of any bias
KERNEL(dense_gradients) {
  Matrix x = rows_of(in[0], 2), dy = rows_of(in[1], 2), d_kernel = rows_of(out[0], 2);
  if (takes_int8(options[0], x.rows, x.columns, dy.columns)) {
    multiply_columns_in_int8(x, dy, d_kernel);
  } else {
    multiply_columns(x, dy, options[0], ZEROS, d_kernel);
  }
  if (!out[1].data) return;
  float *d_bias = zeroed(rows_of(out[1], 1)).data;
  for (long top = 0; top < dy.rows; top += 8) EACH_VECTOR(dy.columns) {
    Vector sum = all(0);
    for (long i = top; i < least(top + 8, dy.rows); i++) sum += load(row(dy, i) + c, n);
    store(d_bias + c, load(d_bias + c, n) + sum, n);
  }
}
