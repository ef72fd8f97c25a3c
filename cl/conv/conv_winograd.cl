// 3x3 convolution on CPUs by Winograd's F(4x4, 3x3), with the points 0, +-3/4, +-3/2 and infinity: a 6x6
// patch gives a 4x4 tile from 36 products a channel instead of 144. One work-item takes `block_tiles`
// tiles and `block_cols` filters through all three steps, so that what lies between stays in its cache.
// The transformed weights are packed as [panel, plane, word, PANEL], and a word is one channel.
//
// A pixel's rounding error follows the whole patch, not its own window. So two more planes go through the same
// product: DOUBT, the square of the least sum of magnitudes that makes the error tolerable, and ASSURED, which that
// sum reaches for every pixel of the tile. Where that is not enough, a pixel turns to its own terms.
//
// With PAIR_DOT it is F(2x2, 3x3) of bytes, 16 products instead of 36, and exact. A word is then two shorts.
#define VECTORS (PANEL / 16)
#define SIDE (TILE + 2)
#define POINTS (SIDE * SIDE)
#define DOUBT POINTS
#define ASSURED (POINTS + 1)
#define PLANES (PAIR_DOT ? POINTS : POINTS + 2)
#define EACH_SUM UNROLL for (int i = 0; i < ITEM_TILES; i++) UNROLL for (int j = 0; j < VECTORS; j++)
#define ADD_WORD(word) UNROLL for (int j = 0; j < VECTORS; j++) { \
    const float16 b = LOAD_FLOATS(16, __global, weights + (word) * PANEL + j * 16); \
    UNROLL for (int i = 0; i < ITEM_TILES; i++) sums[i][j] += PRODUCT(a[i][word], b); \
}
#define TRIP (VECTORS == 1 ? 4 : 1)  // words, as in gemm_panel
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
    const float16 even_1 = d4 - 2.25f * d2, odd_1 = d3 - 2.25f * d1, even_2 = d4 - 0.5625f * d2, odd_2 = d3 - 0.5625f * d1;
    line[0] = 1.265625f * d0 + (even_1 - 0.5625f * d2);
    line[step] = even_1 + 0.75f * odd_1, line[2 * step] = even_1 - 0.75f * odd_1;
    line[3 * step] = even_2 + 1.5f * odd_2, line[4 * step] = even_2 - 1.5f * odd_2;
    line[5 * step] = d5 - 0.5625f * d3 - 2.25f * odd_2;
}

// Six points become four pixels, in the first four places.
INLINE void collect(float16 *line, const int step) {
    const float16 even_1 = line[step] + line[2 * step], odd_1 = line[step] - line[2 * step];
    const float16 even_2 = line[3 * step] + line[4 * step], odd_2 = line[3 * step] - line[4 * step];
    line[0] += even_1 + even_2;
    line[step] = 0.75f * odd_1 + 1.5f * odd_2;
    line[2 * step] = 0.5625f * even_1 + 2.25f * even_2;
    line[3 * step] = 0.421875f * odd_1 + (3.375f * odd_2 + line[5 * step]);
}

#define MAGNITUDE(x) as_float16(as_int16(x) & 0x7fffffff)
#define IS_OUTER(point) ((point) == 3 || (point) == 4)

// The magnitudes under the windows of a patch, line by line: those of the last line, of the last two, and of the
// lightest whole window so far in each column.
typedef struct { float16 last[TILE], last_two[TILE], lightest[TILE], all; } Windows;

INLINE void add_line(Windows *windows, const float16 *line, int ends_windows) {
    float16 size[SIDE];
    UNROLL for (int x = 0; x < SIDE; x++) size[x] = MAGNITUDE(line[x]);
    UNROLL for (int x = 0; x < TILE; x++) {
        const float16 three = size[x | 1] + size[(x | 1) + 1] + size[x + x % 2 * 2], whole = three + windows->last_two[x];
        if (ends_windows) windows->lightest[x] = LEAST(whole, windows->lightest[x]);
        windows->last_two[x] = three + windows->last[x], windows->last[x] = three;
        if (x % 3 == 0) windows->all += three;
    }
}

// With the weights that the planner expects of each point.
INLINE float16 energy_of(const float16 *column) {
    float16 inner = 0.0f, outer = 0.0f;
    UNROLL for (int y = 0; y < SIDE; y++) *(IS_OUTER(y) ? &outer : &inner) += column[SIDE * y] * column[SIDE * y];
    return inner + OUTER_WEIGHT * outer;
}

// No lane does if either is NaN, or both are infinite.
INLINE int outweighs(float16 magnitudes, float16 doubt) {
    int16 holds = magnitudes * magnitudes - doubt >= 0.0f;
    int all_hold = -1;
    UNROLL for (int lane = 0; lane < 16; lane++) all_hold &= ((int *)&holds)[lane];
    return all_hold;
}

// `fast`, as soon as the pixel's own terms outweigh the doubt; if they never do, their plain sum. The plain weights
// are packed as [panel, tap, channel, 16]. A tenth tap holds the factor that brings a filter to the doubt's scale.
INLINE float16 checked(PARAMETERS, int image, int top, int left, int col, float16 fast, float16 assured, float16 doubt) {
    __global const float *weights = PLAIN_POINTER + col * 10 * words;
    const float16 factor = FROM_GLOBAL(16, weights + 9 * words * 16), own = MAGNITUDE(fast) * factor;
    const float16 known = MOST(own, assured);
    float16 sums = 0.0f, magnitudes = 0.0f;
    NO_UNROLL for (int tap = 0; tap < 9; tap++) {
        const int y = top + tap / 3, x = left + tap % 3;
        if ((uint)y >= (uint)height || (uint)x >= (uint)width) continue;
        NO_UNROLL for (int channel = 0; channel < words; channel += 16) {
            if (outweighs(MOST(known, magnitudes * factor), doubt)) return fast;
            float pixel[16];
            TO_ARRAY(16, pixel, LOAD_X(x_offset + image * image_stride + y * y_stride + x * x_stride + channel));
            float16 part = 0.0f;
            NO_UNROLL for (int i = 0; i < LEAST(16, words - channel); i++) {
                const float16 term = pixel[i] * FROM_GLOBAL(16, weights + (tap * words + channel + i) * 16);
                part += term, magnitudes += MAGNITUDE(term);
            }
            sums += part;
        }
    }
    return sums;
}
#endif

KERNEL(conv_winograd) {
    UNPACK_ARGUMENTS();
    const int across = (out_width + TILE - 1) / TILE, down = (out_height + TILE - 1) / TILE;
    const int shares = (cols + block_cols - 1) / block_cols, share = GLOBAL_ID % shares;
    const int first_tile = GLOBAL_ID / shares * block_tiles, my_tiles = LEAST(block_tiles, tiles - first_tile);
    // An odd number of cache lines keeps the points in different sets.
    const int tile_pitch = (words + 15) / 16 * 16, point_pitch = block_tiles * tile_pitch | 16;
    float16 patches[PLANES * (MOST_TILES * MOST_WORDS / 16 + 1)];
    Sums products[PLANES * SUMS_PITCH];

    for (int tile = 0; tile < my_tiles; tile++) {
        const int band = (first_tile + tile) / across;
        const int top = band % down * TILE - pad_top, left = (first_tile + tile) % across * TILE - pad_left;
        const int corner = x_offset + band / down * image_stride + top * y_stride + left * x_stride;
        for (int word = 0, channel = 0; word < words; word += VECTOR_WORDS, channel += 16) {
            Channels patch[POINTS];
#if !PAIR_DOT
            Windows windows = {.lightest = {(float16)INFINITY, (float16)INFINITY, (float16)INFINITY, (float16)INFINITY}};
            float16 energy = 0.0f;
#endif
            EACH_LINE for (int y = 0; y < SIDE; y++) {
                UNROLL for (int x = 0; x < SIDE; x++) {
                    const int exists = (uint)(top + y) < (uint)height && (uint)(left + x) < (uint)width;
                    patch[SIDE * y + x] = exists ? LOAD_X(corner + y * y_stride + x * x_stride + channel) : (Channels)0;
                }
#if !PAIR_DOT
                add_line(&windows, patch + SIDE * y, y >= 2 && top + pad_top + y - 2 < out_height);
#endif
                spread(patch + SIDE * y, 1);
            }
            float *to = (float *)patches + tile * tile_pitch + word;
            EACH_LINE for (int x = 0; x < SIDE; x++) {
                spread(patch + x, SIDE);
                UNROLL for (int y = 0; y < SIDE; y++)
                    TO_ARRAY(VECTOR_WORDS, to + (SIDE * y + x) * point_pitch, AS_WORDS(patch[SIDE * y + x]));
#if !PAIR_DOT
                energy += (IS_OUTER(x) ? OUTER_WEIGHT : 1.0f) * energy_of(patch + x);
#endif
            }
#if !PAIR_DOT
            float16 lightest = windows.lightest[0];
            UNROLL for (int x = 1; x < TILE; x++)
                if (left + pad_left + x < out_width) lightest = LEAST(windows.lightest[x], lightest);
            TO_ARRAY(16, to + ASSURED * point_pitch, lightest);
            // Only zeros are beyond doubt: the squares of tiny numbers would vanish.
            TO_ARRAY(16, to + DOUBT * point_pitch, energy + (windows.all > 0.0f ? LEAST_ENERGY : 0.0f));
#endif
        }
    }

    for (int first_col = share * block_cols; first_col < LEAST(cols, (share + 1) * block_cols); first_col += PANEL) {
        NO_UNROLL for (int point = 0; point < PLANES; point++) {
            __global const float *weights = WEIGHT_POINTER + (first_col * PLANES + point * PANEL) * words;
            for (int tile = 0; tile < my_tiles; tile += ITEM_TILES) {
                const float *a[ITEM_TILES];
                UNROLL for (int i = 0; i < ITEM_TILES; i++)
                    a[i] = (const float *)patches + point * point_pitch + LEAST(tile + i, my_tiles - 1) * tile_pitch;
                __global const float *ahead = weights + (PANEL + tile / ITEM_TILES % (VECTORS * TRIP) * (16 / TRIP)) * words;
                Sums *totals = products + point * SUMS_PITCH + tile * VECTORS;
                NO_UNROLL for (long block = 0; block < words; block += BLOCK_WORDS) {  // which bounds the rounding error
                    Sums sums[ITEM_TILES][VECTORS];
                    EACH_SUM sums[i][j] = 0;
                    const long end = LEAST(block + BLOCK_WORDS, words);
                    long word = block;
                    NO_UNROLL for (; word + TRIP <= end; word += TRIP) {
                        PREFETCH(ahead + word * (16 / TRIP));
                        if (TRIP > 1) PREFETCH_NEAR(a[0] + ITEM_TILES * (tile_pitch + word));
                        UNROLL for (int turn = 0; turn < TRIP; turn++) ADD_WORD(word + turn)
                    }
                    NO_UNROLL for (; word < end; word++) ADD_WORD(word)
                    if (block) EACH_SUM sums[i][j] += totals[i * VECTORS + j];
                    EACH_SUM totals[i * VECTORS + j] = sums[i][j];
                }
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
#if !PAIR_DOT
                const float16 doubt = products[DOUBT * SUMS_PITCH + tile * VECTORS + j];
                const float16 assured = products[ASSURED * SUMS_PITCH + tile * VECTORS + j];
                const int is_doubtful = !outweighs(assured, doubt);
#endif
                NO_UNROLL for (int y = 0; y < LEAST(TILE, out_height - top); y++) {
                    collect(patch + SIDE * y, 1);
#if !PAIR_DOT
                    NO_UNROLL for (int x = 0; is_doubtful && x < LEAST(TILE, out_width - left); x++)
                        patch[SIDE * y + x] = checked(ARGUMENTS, band / down, top + y - pad_top, left + x - pad_left,
                                                      first_col + j * 16, patch[SIDE * y + x], assured, doubt);
#endif
                    NO_UNROLL for (int x = 0; x < LEAST(TILE, out_width - left); x++)
                        epilogue(ARGUMENTS, corner + y * out_width + x, first_col + j * 16, FINISHED(patch[SIDE * y + x]));
                }
            }
        }
    }
}
