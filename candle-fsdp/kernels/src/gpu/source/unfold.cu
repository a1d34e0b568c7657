// From images to the columns of a convolution, and back. A thread makes one element.

// Each pair is for the height and the width. Sizes are in 32 bits, where a division costs far less.
struct Windows {
  int batch, channels, image[2], positions[2], kernel[2], stride[2], padding[2], dilation[2];

  INLINE Windows(Reader& read) {
    batch = read.index(), channels = read.index();
    image[0] = read.index(), image[1] = read.index(), positions[0] = read.index(), positions[1] = read.index();
    kernel[0] = read.index(), kernel[1] = read.index(), stride[0] = read.index(), stride[1] = read.index();
    padding[0] = read.index(), padding[1] = read.index(), dilation[0] = read.index(), dilation[1] = read.index();
  }

  // The pixel under a tap of the kernel at a position, or -1 if that is padding.
  INLINE int pixel_of(int axis, int tap, int position) const {
    int pixel = position * stride[axis] + tap * dilation[axis] - padding[axis];
    return pixel >= 0 && pixel < image[axis] ? pixel : -1;
  }

  // The position at which a tap is over a pixel, or -1 if there is none.
  INLINE int position_of(int axis, int tap, int pixel) const {
    int distance = pixel + padding[axis] - tap * dilation[axis], position = distance / stride[axis];
    return distance >= 0 && position * stride[axis] == distance && position < positions[axis] ? position : -1;
  }
};

template <int N, typename Image, typename Column>
KERNEL(unfold) {
  Reader read(arguments);
  Index count = read.index();
  Windows w(read);
  Span<1, Image> images(read);
  Span<1, Column> columns(read);
  int area = w.positions[0] * w.positions[1], taps = w.kernel[0] * w.kernel[1];
  EACH_STEP(at, count, 1) {
    int plane = at / area, position = at - (Index)plane * area;
    int sample = plane % w.batch, tap = plane / w.batch % taps, channel = plane / w.batch / taps;
    int y = w.pixel_of(0, tap / w.kernel[1], position / w.positions[1]), x = w.pixel_of(1, tap % w.kernel[1], position % w.positions[1]);
    float value = 0.f;
    if (y >= 0 && x >= 0) value = images[(((Index)sample * w.channels + channel) * w.image[0] + y) * w.image[1] + x][0];
    columns.put(at, splat<1>(value));
  }
}

template <int N, typename Column, typename Bias, typename Image>
KERNEL(fold) {
  Reader read(arguments);
  Index count = read.index();
  Windows w(read);
  Span<1, Column> columns(read);
  Span<1, Bias> bias(read);
  Span<1, Image> images(read);
  int area = w.image[0] * w.image[1];
  EACH_STEP(at, count, 1) {
    int plane = at / area, pixel = at - (Index)plane * area, sample = plane / w.channels, channel = plane % w.channels;
    float sum = bias[channel][0];
    for (int down = 0; down < w.kernel[0]; down++) {
      int y = w.position_of(0, down, pixel / w.image[1]);
      for (int across = 0; y >= 0 && across < w.kernel[1]; across++) {
        int x = w.position_of(1, across, pixel % w.image[1]);
        Index row = ((Index)channel * w.kernel[0] + down) * w.kernel[1] + across;
        if (x >= 0) sum += columns[((row * w.batch + sample) * w.positions[0] + y) * w.positions[1] + x][0];
      }
    }
    images.put(at, splat<1>(sum));
  }
}
