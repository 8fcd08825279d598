// 2x2 max pooling of images with even sides, and its gradient.

// Writes the maxima of x, and the corner that each comes from.
static void pool(Images x, Images maxima, Images corners) {
  long width = maxima.width, channels = maxima.channels;
  for (long pixel = 0; pixel < maxima.count * maxima.height * width; pixel++) {
    float *from = x.data + (4 * pixel - pixel % width * 2) * channels;
    EACH_VECTOR(channels) {
      Vector highest = load(from + c, n), winner = all(0);
      UNROLLED for (int corner = 1; corner < 4; corner++) {
        Vector value = load(from + (corner / 2 * 2 * width + corner % 2) * channels + c, n);
        Integers wins = (value > highest) | (value != value);
        highest = where(wins, value, highest), winner = where(wins, all(corner), winner);
      }
      store(maxima.data + pixel * channels + c, highest, n);
      store(corners.data + pixel * channels + c, winner, n);
    }
  }
}

// Writes each maximum's gradient to its corner of dx, and zeros to the other three.
static void unpool(Images corners, Images dy, Images dx) {
  long width = dy.width, channels = dy.channels;
  for (long pixel = 0; pixel < dy.count * dy.height * width; pixel++) {
    float *to = dx.data + (4 * pixel - pixel % width * 2) * channels;
    EACH_VECTOR(channels) {
      Vector winner = load(corners.data + pixel * channels + c, n);
      Vector d = load(dy.data + pixel * channels + c, n);
      UNROLLED for (int corner = 0; corner < 4; corner++) {
        long offset = (corner / 2 * 2 * width + corner % 2) * channels;
        store(to + offset + c, where(winner == all(corner), d, all(0)), n);
      }
    }
  }
}

// Returns scratch memory for the images that pooling turns into `pooled`.
static Images scratch_unpooled(Images pooled) {
  Images x = {NULL, pooled.count, 2 * pooled.height, 2 * pooled.width, pooled.channels};
  x.data = scratch(x.count * x.height * x.width * x.channels * sizeof(float));
  return x;
}

// x -> the maxima, and their corners
KERNEL(max_pool) { pool(images_of(in[0]), images_of(out[0]), images_of(out[1])); }

// the corners, dy -> dx
KERNEL(max_pool_gradient) { unpool(images_of(in[0]), images_of(in[1]), images_of(out[0])); }
