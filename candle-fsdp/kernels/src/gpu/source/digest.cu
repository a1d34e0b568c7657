// The same terms as the CPU's `digest_term`. A wrapping sum of integers is the same in any order.
KERNEL(digest) {
  Reader read{arguments, 0};
  Index count = read.index(), piece = read.index(), len = read.index();
  Word first_index = read.index(), sum = 0;
  Span x = read.span(), total = read.span();
  EACH_ROW(row, count) {
    Index start = row * piece, width = len - start < piece ? len - start : piece;
    EACH_COLUMN(at, width) {
      Word term = (first_index + start + at + 1) * 0x9e3779b97f4a7c15ull + __float_as_uint(x[start + at]);
      term = (term ^ term >> 30) * 0xbf58476d1ce4e5b9ull;
      term = (term ^ term >> 27) * 0x94d049bb133111ebull;
      sum += term ^ term >> 31;
    }
  }
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd((Word*)total.data, sum);
}

