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
  long rows = in[0].shape[0], width = in[0].shape[1], step = most(8, 1024 / width);
  float *totals = memset(out[0].data, 0, 2 * width * sizeof(float));
  for (long top = 0; top < rows; top += step) {
    EACH_VECTOR(width) {
      Vector sum = all(0), products = all(0);
      for (long i = top; i < least(top + step, rows); i++) {
        Vector a = load(in[0].data + i * width + c, n);
        sum += a, products += a * load(in[1].data + i * width + c, n);
      }
      store(totals + c, load(totals + c, n) + sum, n);
      store(totals + width + c, load(totals + width + c, n) + products, n);
    }
  }
}
