// 3x3 convolution on CPUs by Winograd's F(4x4, 3x3), with the points 0, +-1, +-2 and infinity: a 6x6
// patch gives a 4x4 tile from 36 products a channel instead of 144. One work-item takes `block_tiles`
// tiles and `block_cols` filters through all three steps, so that what lies between stays in its cache.
// The transformed weights are packed as [panel, point, word, PANEL], and a word is one channel.
// With PAIR_DOT it is F(2x2, 3x3) of bytes, 16 products instead of 36, and exact. A word is then two shorts.
#define VECTORS (PANEL / 16)
#define SIDE (TILE + 2)
#define POINTS (SIDE * SIDE)
#define PATCH_PITCH (MOST_TILES * MOST_WORDS + 16)  // the spare line keeps the points in different cache sets
#define SUMS_PITCH (MOST_TILES * VECTORS + 1)

#if PAIR_DOT
typedef short16 Channels;
typedef uint16 Sums;  // they may wrap on the way, and the result fits
#define VECTOR_WORDS 8
#define EACH_LINE UNROLL  // the patch fits in registers
#define AS_WORDS as_float8
#define PRODUCT(a, b) as_uint16(PAIR_SUMS(a, b))
#define FINISHED(sums) (as_int16(sums) >> 2)  // the weights were made whole by a factor of four

INLINE void spread(Channels *line, const int step) {
    const Channels d1 = line[step], d2 = line[2 * step];
    line[0] -= d2, line[step] = d1 + d2, line[2 * step] = d2 - d1, line[3 * step] -= d1;
}

// Four points become two pixels, in the first two places.
INLINE void collect(Sums *line, const int step) {
    line[0] += line[step] + line[2 * step];
    line[step] += line[3 * step] - line[2 * step];
}
#else
typedef float16 Channels;
typedef float16 Sums;
#define VECTOR_WORDS 16
#define EACH_LINE NO_UNROLL
#define AS_WORDS
#define PRODUCT(a, b) (a) * (b)
#define FINISHED(sums) (sums)

INLINE void spread(float16 *line, const int step) {
    const float16 d0 = line[0], d1 = line[step], d2 = line[2 * step];
    const float16 d3 = line[3 * step], d4 = line[4 * step], d5 = line[5 * step];
    const float16 even_1 = d4 - 4.0f * d2, odd_1 = d3 - 4.0f * d1, even_2 = d4 - d2, odd_2 = d3 - d1;
    line[0] = 4.0f * d0 + (even_1 - d2);
    line[step] = even_1 + odd_1, line[2 * step] = even_1 - odd_1;
    line[3 * step] = even_2 + 2.0f * odd_2, line[4 * step] = even_2 - 2.0f * odd_2;
    line[5 * step] = d5 - d3 - 4.0f * odd_2;
}

// Six points become four pixels, in the first four places.
INLINE void collect(float16 *line, const int step) {
    const float16 even_1 = line[step] + line[2 * step], odd_1 = line[step] - line[2 * step];
    const float16 even_2 = line[3 * step] + line[4 * step], odd_2 = line[3 * step] - line[4 * step];
    line[0] += even_1 + even_2;
    line[step] = odd_1 + 2.0f * odd_2;
    line[2 * step] = even_1 + 4.0f * even_2;
    line[3 * step] = odd_1 + 8.0f * odd_2 + line[5 * step];
}
#endif

KERNEL(1) void conv_winograd(PARAMETERS) {
    const int across = (out_width + TILE - 1) / TILE, down = (out_height + TILE - 1) / TILE;
    const int shares = (cols + block_cols - 1) / block_cols, share = get_global_id(0) % shares;
    const int first_tile = get_global_id(0) / shares * block_tiles, my_tiles = LEAST(block_tiles, tiles - first_tile);
    float16 patches[POINTS * PATCH_PITCH / 16];
    Sums products[POINTS * SUMS_PITCH];

    for (int tile = 0; tile < my_tiles; tile++) {
        const int band = (first_tile + tile) / across;
        const int top = band % down * TILE - pad_top, left = (first_tile + tile) % across * TILE - pad_left;
        const int corner = x_offset + band / down * image_stride + top * y_stride + left * x_stride;
        for (int word = 0, channel = 0; word < words; word += VECTOR_WORDS, channel += 16) {
            Channels patch[POINTS];
            EACH_LINE for (int y = 0; y < SIDE; y++) {
                UNROLL for (int x = 0; x < SIDE; x++) {
                    const int exists = (uint)(top + y) < (uint)height && (uint)(left + x) < (uint)width;
                    patch[SIDE * y + x] = exists ? LOAD_X(corner + y * y_stride + x * x_stride + channel) : (Channels)0;
                }
                spread(patch + SIDE * y, 1);
            }
            float *to = (float *)patches + tile * MOST_WORDS + word;
            EACH_LINE for (int x = 0; x < SIDE; x++) {
                spread(patch + x, SIDE);
                UNROLL for (int y = 0; y < SIDE; y++)
                    TO_ARRAY(VECTOR_WORDS, to + (SIDE * y + x) * PATCH_PITCH, AS_WORDS(patch[SIDE * y + x]));
            }
        }
    }

    for (int first_col = share * block_cols; first_col < LEAST(cols, (share + 1) * block_cols); first_col += PANEL) {
        NO_UNROLL for (int point = 0; point < POINTS; point++) {
            __global const float *weights = WEIGHT_POINTER + (first_col * POINTS + point * PANEL) * words;
            for (int tile = 0; tile < my_tiles; tile += ITEM_TILES) {
                const float *a[ITEM_TILES];
                Sums sums[ITEM_TILES][VECTORS];
                UNROLL for (int i = 0; i < ITEM_TILES; i++) {
                    a[i] = (const float *)patches + point * PATCH_PITCH + LEAST(tile + i, my_tiles - 1) * MOST_WORDS;
                    UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] = 0;
                }
                __global const float *ahead = weights + (PANEL + tile / ITEM_TILES % VECTORS * 16) * words;
                NO_UNROLL for (long word = 0; word < words; word++) {
                    PREFETCH(ahead + word * 16);
                    UNROLL for (int j = 0; j < VECTORS; j++) {
                        const float16 b = LOAD_FLOATS(16, __global, weights + word * PANEL + j * 16);
                        UNROLL for (int i = 0; i < ITEM_TILES; i++) sums[i][j] += PRODUCT(a[i][word], b);
                    }
                }
                UNROLL for (int i = 0; i < ITEM_TILES; i++)
                    UNROLL for (int j = 0; j < VECTORS; j++)
                        products[point * SUMS_PITCH + (tile + i) * VECTORS + j] = sums[i][j];
            }
        }
        for (int tile = 0; tile < my_tiles; tile++) {
            const int band = (first_tile + tile) / across;
            const int top = band % down * TILE, left = (first_tile + tile) % across * TILE;
            const int corner = (band / down * out_height + top) * out_width + left;
            NO_UNROLL for (int j = 0; j < VECTORS && first_col + j * 16 < cols; j++) {
                Sums patch[POINTS];
                EACH_LINE for (int x = 0; x < SIDE; x++) {
                    UNROLL for (int y = 0; y < SIDE; y++)
                        patch[SIDE * y + x] = products[(SIDE * y + x) * SUMS_PITCH + tile * VECTORS + j];
                    collect(patch + x, SIDE);
                }
                NO_UNROLL for (int y = 0; y < LEAST(TILE, out_height - top); y++) {
                    collect(patch + SIDE * y, 1);
                    NO_UNROLL for (int x = 0; x < LEAST(TILE, out_width - left); x++)
                        epilogue(ARGUMENTS, corner + y * out_width + x, first_col + j * 16, FINISHED(patch[SIDE * y + x]));
                }
            }
        }
    }
}
