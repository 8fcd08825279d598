// LayerNorm with its gradients, and the sums that BatchNorm needs.

// x [rows, width], scale, bias, epsilon -> y, and each row's mean and inverse deviation [rows, 2]
KERNEL(layer_norm) {
  long width = in[0].shape[1];
  for (long i = 0; i < in[0].shape[0]; i++) {
    float *x = in[0].data + i * width, *y = out[0].data + i * width;
    Vector sum = all(0), squares = all(0);
    EACH_VECTOR(width) sum += load(x + c, n);
    float mean = sum_of(sum) / width;
    EACH_VECTOR(width) {
      Vector centred = filled(load(x + c, n) - mean, n, 0);
      squares += centred * centred;
    }
    float inverse = 1 / sqrtf(sum_of(squares) / width + *in[3].data);
    EACH_VECTOR(width) {
      Vector unit = (load(x + c, n) - mean) * inverse;
      store(y + c, unit * load(in[1].data + c, n) + load(in[2].data + c, n), n);
    }
    out[1].data[2 * i] = mean, out[1].data[2 * i + 1] = inverse;
  }
}

// x, scale, the rows' statistics, dy -> the gradients of x, of the scale and of the bias
KERNEL(layer_norm_gradients) {
  long width = in[0].shape[1];
  float *scale = in[1].data, *d_scale = memset(out[1].data, 0, width * sizeof(float));
  float *d_bias = memset(out[2].data, 0, width * sizeof(float));
  for (long i = 0; i < in[0].shape[0]; i++) {
    float *x = in[0].data + i * width, *dy = in[3].data + i * width, *dx = out[0].data + i * width;
    float mean = in[2].data[2 * i], inverse = in[2].data[2 * i + 1];
    Vector offsets = all(0), slopes = all(0);
    EACH_VECTOR(width) {
      Vector unit = (load(x + c, n) - mean) * inverse, d = load(dy + c, n);
      store(d_scale + c, load(d_scale + c, n) + d * unit, n);
      store(d_bias + c, load(d_bias + c, n) + d, n);
      d *= load(scale + c, n);
      offsets += d, slopes += d * unit;
    }
    float offset = sum_of(offsets) / width, slope = sum_of(slopes) / width;
    EACH_VECTOR(width) {
      Vector unit = (load(x + c, n) - mean) * inverse;
      Vector d = load(dy + c, n) * load(scale + c, n);
      store(dx + c, (d - offset - slope * unit) * inverse, n);
    }
  }
}

// a and b [rows, width] -> the sums of a and of a * b down each column [2, width]
KERNEL(column_sums) {
  Matrix a = rows_of(in[0], 2), b = rows_of(in[1], 2), totals = zeroed(rows_of(out[0], 2));
  Matrix partial = scratch_matrix(2, a.columns);  // of a few rows, which keeps the rounding small
  float *sums = row(partial, 0), *products = row(partial, 1);
  for (long top = 0; top < a.rows; top += 256) {
    zeroed(partial);
    for (long i = top; i < least(top + 256, a.rows); i++) EACH_VECTOR(a.columns) {
      Vector x = load(row(a, i) + c, n), y = load(row(b, i) + c, n);
      store(sums + c, load(sums + c, LANES) + x, LANES);
      store(products + c, load(products + c, LANES) + x * y, LANES);
    }
    for (long i = 0; i < 2; i++) EACH_VECTOR(a.columns) {
      store(row(totals, i) + c, load(row(totals, i) + c, n) + load(row(partial, i) + c, n), n);
    }
  }
}
