// 3x3 convolution on CPUs by Winograd's F(4x4, 3x3), with the points 0, +-1, +-2 and infinity: a 6x6
// patch gives a 4x4 tile from 36 products a channel instead of 144. One work-item takes `block_tiles`
// tiles and `block_cols` filters through all three steps, so that what lies between stays in its cache.
// The transformed weights are packed as [panel, point, channel, PANEL].
#define VECTORS (PANEL / 16)
#define POINTS 36
#define PATCH_PITCH (MOST_TILES * MOST_CHANNELS + 16)  // the spare line keeps the points in different cache sets
#define SUMS_PITCH (MOST_TILES * VECTORS + 1)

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

KERNEL(1) void conv_winograd(PARAMETERS) {
    const int across = (out_width + 3) / 4, down = (out_height + 3) / 4;
    const int shares = (cols + block_cols - 1) / block_cols, share = get_global_id(0) % shares;
    const int first_tile = get_global_id(0) / shares * block_tiles, my_tiles = LEAST(block_tiles, tiles - first_tile);
    float16 patches[POINTS * PATCH_PITCH / 16], products[POINTS * SUMS_PITCH];

    for (int tile = 0; tile < my_tiles; tile++) {
        const int band = (first_tile + tile) / across;
        const int top = band % down * 4 - pad_top, left = (first_tile + tile) % across * 4 - pad_left;
        const int corner = x_offset + band / down * image_stride + top * y_stride + left * x_stride;
        for (int channel = 0; channel < channels; channel += 16) {
            float16 patch[POINTS];
            NO_UNROLL for (int y = 0; y < 6; y++) {
                UNROLL for (int x = 0; x < 6; x++) {
                    const int exists = (uint)(top + y) < (uint)height && (uint)(left + x) < (uint)width;
                    patch[6 * y + x] = exists ? LOAD_X(corner + y * y_stride + x * x_stride + channel) : 0.0f;
                }
                spread(patch + 6 * y, 1);
            }
            NO_UNROLL for (int x = 0; x < 6; x++) {
                spread(patch + x, 6);
                UNROLL for (int y = 0; y < 6; y++)
                    patches[((6 * y + x) * PATCH_PITCH + tile * MOST_CHANNELS + channel) / 16] = patch[6 * y + x];
            }
        }
    }

    for (int first_col = share * block_cols; first_col < LEAST(cols, (share + 1) * block_cols); first_col += PANEL) {
        NO_UNROLL for (int point = 0; point < POINTS; point++) {
            __global const float *weights = WEIGHT_POINTER + (first_col * POINTS + point * PANEL) * channels;
            for (int tile = 0; tile < my_tiles; tile += ITEM_TILES) {
                const float *a[ITEM_TILES];
                float16 sums[ITEM_TILES][VECTORS];
                UNROLL for (int i = 0; i < ITEM_TILES; i++) {
                    a[i] = (const float *)patches + point * PATCH_PITCH + LEAST(tile + i, my_tiles - 1) * MOST_CHANNELS;
                    UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] = 0.0f;
                }
                __global const float *ahead = weights + (PANEL + tile / ITEM_TILES % VECTORS * 16) * channels;
                NO_UNROLL for (long channel = 0; channel < channels; channel++) {
                    PREFETCH(ahead + channel * 16);
                    UNROLL for (int j = 0; j < VECTORS; j++) {
                        const float16 b = LOAD_FLOATS(16, __global, weights + channel * PANEL + j * 16);
                        UNROLL for (int i = 0; i < ITEM_TILES; i++) sums[i][j] += a[i][channel] * b;
                    }
                }
                UNROLL for (int i = 0; i < ITEM_TILES; i++)
                    UNROLL for (int j = 0; j < VECTORS; j++)
                        products[point * SUMS_PITCH + (tile + i) * VECTORS + j] = sums[i][j];
            }
        }
        for (int tile = 0; tile < my_tiles; tile++) {
            const int band = (first_tile + tile) / across, top = band % down * 4, left = (first_tile + tile) % across * 4;
            const int corner = (band / down * out_height + top) * out_width + left;
            NO_UNROLL for (int j = 0; j < VECTORS && first_col + j * 16 < cols; j++) {
                float16 patch[POINTS];
                NO_UNROLL for (int x = 0; x < 6; x++) {
                    UNROLL for (int y = 0; y < 6; y++)
                        patch[6 * y + x] = products[(6 * y + x) * SUMS_PITCH + tile * VECTORS + j];
                    collect(patch + x, 6);
                }
                NO_UNROLL for (int y = 0; y < LEAST(4, out_height - top); y++) {
                    collect(patch + 6 * y, 1);
                    NO_UNROLL for (int x = 0; x < LEAST(4, out_width - left); x++)
                        epilogue(ARGUMENTS, corner + y * out_width + x, first_col + j * 16, patch[6 * y + x]);
                }
            }
        }
    }
}
