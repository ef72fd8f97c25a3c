// Interprets a program of maps and reductions; schedule/generic/program.py writes it, and explains the instructions.
// A register holds one word for each of CHUNK neighbouring elements, so that decoding costs little beside the work.
// An index has two coordinates: `outer`, which all lanes share, and `first` plus the lane.
#define NUMBER(word) ((word) & 1 ? numbers[(word) >> 1] : (word) >> 1)
#define GET(words) LOAD_LANES(int, LANES, __private, words)
#define PUT(words, value) STORE_LANES(int, LANES, __private, words, value)
#define EACH_LANE ONE_BY_ONE for (int lane = 0; lane < count; lane++)
#define EACH_VECTOR ONE_BY_ONE for (int lane = 0; lane < count; lane += LANES)
#define ON_INTS(op, result) case op: EACH_VECTOR { const INTS a = GET(as + lane), b = GET(bs + lane); PUT(to + lane, result); } break;
#define ON_FLOATS(op, result) case op: EACH_VECTOR { \
    const FLOATS a = AS_FLOATS(GET(as + lane)), b = AS_FLOATS(GET(bs + lane)); \
    PUT(to + lane, AS_INTS(result)); \
} break;
#define AS_UINTS WITH_LANES(as_uint, LANES)
#define WRAPPING(a, op, b) AS_INTS(AS_UINTS(a) op AS_UINTS(b))
#define REGISTER(index) (registers + (index) * (CHUNK + SLACK))

// `dims` are pairs of a size and a stride, innermost first.
OUTLINED int offset_of(__global const int *dims, const int *numbers, int rank, uint index) {
    int offset = 0;
    ONE_BY_ONE for (int axis = 0; axis < rank; axis++) {
        const uint size = NUMBER(dims[2 * axis]), rest = axis + 1 < rank ? index / size : 0;
        offset += (int)(index - rest * size) * NUMBER(dims[2 * axis + 1]);
        index = rest;
    }
    return offset;
}

// Of an element of eight bytes, `start` is that of one half.
INLINE int element_at(Buffer start, int itemsize, int at) {
    if (itemsize >= 4) return *(__global const int *)(start + (size_t)at * itemsize);
    return itemsize == 2 ? ((__global const ushort *)start)[at] : start[at];
}

INLINE void load_view(int *to, Buffer start, int itemsize, __global const int *view, const int *numbers, int outer, int first, int count) {
    __global const int *dims = view + 4 + 2 * view[2];
    const int extent = NUMBER(view[1]), origin = NUMBER(view[0]) + offset_of(view + 4, numbers, view[2], outer);
    const int run = NUMBER(dims[0]), stride = NUMBER(dims[1]), runs = NUMBER(dims[2]), run_stride = NUMBER(dims[3]);
    uint row = (uint)first / (uint)run;
    int col = first - row * run, runs_left = 0, row_start = 0;
    ONE_BY_ONE for (int lane = 0; lane < count; row++, col = 0, runs_left--, row_start += run_stride) {
        if (runs_left == 0) {
            row_start = origin + offset_of(dims + 2, numbers, view[3] - 1, row);
            runs_left = runs - row % (uint)runs;
        }
        const int end = lane + LEAST(run - col, count - lane);
        int at = row_start + col * stride;
#if SLACK  // whole vectors, which may pass the end of the run
        if (itemsize == 0 || stride == 0) {
            INTS value = (itemsize ? element_at(start, itemsize, at) : at) + LANE_NUMBERS * stride;
            ONE_BY_ONE for (; lane < end; lane += LANES, value += LANES * stride) PUT(to + lane, value);
        } else if (itemsize == 4 && stride == 1) {
            ONE_BY_ONE for (; lane < end && at <= extent - LANES; lane += LANES, at += LANES)
                PUT(to + lane, LOAD_LANES(int, LANES, __global, (__global const int *)start + at));
        }
#endif
        ONE_BY_ONE for (; lane < end; lane++, at += stride) to[lane] = itemsize ? element_at(start, itemsize, at) : at;
        lane = end;
    }
}

// Addresses are clamped, so that a bad index never reaches another tensor.
INLINE void read_at(int *to, Buffer start, int itemsize, const int *addresses, int last, int count) {
    ONE_BY_ONE for (int lane = 0; lane < count;) {
        const int end = LEAST(lane + LANES, count);
#if SLACK
        const int at = addresses[lane];
        const int16 gaps = GET(addresses + lane) - LANE_NUMBERS ^ at;
        const int8 eight = gaps.lo | gaps.hi;
        const int4 four = eight.lo | eight.hi;
        if (itemsize == 4 && !(four.x | four.y | four.z | four.w) && at >= 0 && at <= last - LANES) {
            PUT(to + lane, LOAD_LANES(int, LANES, __global, (__global const int *)start + at));
            lane = end;
        }
#endif
        ONE_BY_ONE for (; lane < end; lane++) to[lane] = element_at(start, itemsize, clamp_address(addresses[lane], last));
    }
}

INLINE void set_element(Buffer start, int itemsize, int at, int word) {
    if (itemsize >= 4) *(__global int *)(start + (size_t)at * itemsize) = word;
    else if (itemsize == 2) ((__global ushort *)start)[at] = word;
    else start[at] = word;
}

// The spare elements at the end of each row get zeros.
INLINE void store_rows(const int *from, Buffer start, int itemsize, int cols, int pitch, int first, int count) {
    const int row = (uint)first / (uint)cols;
    int col = first - row * cols, at = row * pitch + col;
    ONE_BY_ONE for (int lane = 0; lane < count; col = 0) {
        const int run = LEAST(cols - col, count - lane), end = lane + run;
#if SLACK
        ONE_BY_ONE for (; itemsize == 4 && lane + LANES <= end; lane += LANES, at += LANES)
            STORE_LANES(int, LANES, __global, (__global int *)start + at, GET(from + lane));
#endif
        const int spare = col + run == cols ? pitch - cols : 0;
        ONE_BY_ONE for (; lane < end + spare; lane++, at++) set_element(start, itemsize, at, lane < end ? from[lane] : 0);
        lane = end;
    }
}

#define FUNCTION(name) case OP_##name: return name(a);
#define RARE_FUNCTIONS FUNCTION(tan) FUNCTION(asin) FUNCTION(acos) FUNCTION(atan) FUNCTION(sinh) FUNCTION(cosh) \
    FUNCTION(asinh) FUNCTION(acosh) FUNCTION(atanh) case OP_fmod: return fmod(a, b);
#if IS_RARE || SINES_ARE_USUAL
#define SINES FUNCTION(sin) FUNCTION(cos)
#else
#define SINES
#endif
#define USUAL_FUNCTIONS FUNCTION(log) FUNCTION(log1p) FUNCTION(expm1) SINES case OP_pow: return pow(a, b);

INLINE float float_function(int op, float a, float b) {
    switch (op) {
        USUAL_FUNCTIONS
#if IS_RARE
        RARE_FUNCTIONS
#endif
    }
    return 0;
}

#if HAS_INT64
#define JOINED_WORDS(low, high) ((ulong)(uint)(low) | (ulong)(uint)(high) << 32)
#if HAS_FP64 && IS_RARE
INLINE double double_function(int op, double a, double b) {
    switch (op) {
        USUAL_FUNCTIONS RARE_FUNCTIONS
        FUNCTION(exp) FUNCTION(erf) FUNCTION(tanh)
    }
    return 0;
}
#endif

INLINE ulong wide_result(int op, ulong a, ulong b) {
    const long x = a, y = b;
    switch (op) {
        case OP_add_long: return a + b;
        case OP_sub_long: return a - b;
        case OP_mul_long: return a * b;
        case OP_div_long: return y == 0 ? 0 : y == -1 ? 0 - a : x / y;
        case OP_rem_long: return y == 0 || y == -1 ? 0 : x % y;
        case OP_div_ulong: return b ? a / b : 0;
        case OP_rem_ulong: return b ? a % b : 0;
        case OP_shl_long: return a << b;
        case OP_shr_long: return x >> b;
        case OP_shr_ulong: return a >> b;
        case OP_lt_long: return x < y;
        case OP_lt_ulong: return a < b;
        case OP_long_to_float: return as_uint((float)x);
        case OP_ulong_to_float: return as_uint((float)a);
        case OP_float_to_long: return (long)as_float((uint)a);
        case OP_float_to_ulong: return (ulong)as_float((uint)a);
    }
#if HAS_FP64
    const double u = as_double(a), v = as_double(b);
    switch (op) {
        case OP_add_double: return as_ulong(u + v);
        case OP_sub_double: return as_ulong(u - v);
        case OP_mul_double: return as_ulong(u * v);
        case OP_div_double: return as_ulong(u / v);
        case OP_lt_double: return u < v;
        case OP_eq_double: return u == v;
        case OP_sqrt_double: return as_ulong(sqrt(u));
        case OP_floor_double: return as_ulong(floor(u));
        case OP_ceil_double: return as_ulong(ceil(u));
        case OP_rint_double: return as_ulong(rint(u));
        case OP_trunc_double: return as_ulong(trunc(u));
        case OP_long_to_double: return as_ulong((double)x);
        case OP_ulong_to_double: return as_ulong((double)a);
        case OP_double_to_long: return (long)u;
        case OP_double_to_ulong: return (ulong)u;
        case OP_double_to_int: return (int)u;
        case OP_float_to_double: return as_ulong((double)as_float((uint)a));
        case OP_double_to_float: return as_uint((float)u);
    }
#if IS_RARE
    return as_ulong(double_function(op - WIDE, u, v));
#endif
#endif
    return 0;
}
#endif

// A work-item takes `span` of the `units`. Across rows, a unit is a chunk of the `length` elements. Along rows
// (`parts` is not 0), it is one of the parts of a row of `length` elements, which take its chunks in turn.
GENERIC_KERNEL(generic_map) {
    int registers[REGISTERS * (CHUNK + SLACK)] __attribute__((aligned(4 * LANES)));
    __global const int *table = START_OF(const int, 0);
    const int end = item * span + LEAST(span, units - item * span);
    ONE_BY_ONE for (int unit = item * span; unit < end; unit++) {
        int outer = parts ? unit / parts : 0, first = (unit - outer * parts) * CHUNK;
        int count = LEAST(length - first, CHUNK), unfolded = MOST(count, 1);
        ONE_BY_ONE for (__global const int *next = table + entry; next[0] != OP_end; next += 8) {
            int *const to = REGISTER(next[1]), *const as = REGISTER(next[2]), *const bs = REGISTER(next[3]);
            const int op = next[0], word = next[4];
            switch (op) {
                case OP_literal:
                case OP_number: {
                    const INTS value = op == OP_literal ? word : NUMBER(word);
                    PUT(to, value);  // even in a part that has no chunk
                    EACH_VECTOR PUT(to + lane, value);
                } break;
#define ITEMSIZE (next[5] & 15)  // above it, the bytes before the half of a wide element
#define MEMORY buffers[word] + (size_t)(uint)numbers[word] * ITEMSIZE + (next[5] >> 4), ITEMSIZE
                case OP_load: load_view(to, MEMORY, table + next[6], numbers, outer, first, count); break;
                case OP_read: read_at(to, MEMORY, as, NUMBER(next[6]), count); break;
                case OP_store: store_rows(as, MEMORY, NUMBER(next[6]), NUMBER(next[7]), first, count); break;
                case OP_raise_at: EACH_LANE atomic_max(START_OF(int, word) + clamp_address(as[lane], NUMBER(next[6])), bs[lane]); break;
                case OP_check: {
                    int holds = 1;
                    EACH_LANE holds &= as[lane];
                    require(holds, START_OF(int, word), next[6]);
                } break;
                case OP_copy: {
                    int lane = 0;
                    ONE_BY_ONE for (; lane + LANES <= count; lane += LANES) PUT(to + lane, GET(as + lane));
                    ONE_BY_ONE for (; lane < count; lane++) to[lane] = as[lane];
                } break;
                case OP_next_step:
                    if (++outer < NUMBER(next[6])) next -= word;
                    else outer = 0;
                    break;
                case OP_next_chunk:
                    if (length - first > parts * CHUNK) {
                        first += parts * CHUNK;
                        count = LEAST(length - first, CHUNK);
                        next -= word;
                    }
                    break;
                case OP_halve:
                    count = unfolded / 2;
                    unfolded -= count;
                    break;
                case OP_upper_half:
#if SLACK
                    EACH_VECTOR PUT(to + lane, GET(as + unfolded + lane));
#else
                    EACH_LANE to[lane] = as[unfolded + lane];
#endif
                    break;
                case OP_next_half:
                    if (unfolded > 1) next -= word;
                    else first = unit, count = 1, outer = 0;
                    break;

                ON_INTS(OP_where, GET(REGISTER(word) + lane) != 0 ? a : b)
                ON_INTS(OP_add_int, WRAPPING(a, +, b))
                ON_INTS(OP_sub_int, WRAPPING(a, -, b))
                ON_INTS(OP_mul_int, WRAPPING(a, *, b))
                ON_INTS(OP_and, a & b)
                ON_INTS(OP_or, a | b)
                ON_INTS(OP_xor, a ^ b)
                ON_INTS(OP_shl_int, AS_INTS(AS_UINTS(a) << AS_UINTS(b)))
                ON_INTS(OP_shr_int, a >> b)
                ON_INTS(OP_lt_int, (a < b) & 1)
                ON_INTS(OP_eq_int, (a == b) & 1)
                ON_INTS(OP_int_to_float, AS_INTS(WITH_LANES(convert_float, LANES)(a)))
                ON_FLOATS(OP_float_to_int, WITH_LANES(convert_int, LANES)(a))
                ON_FLOATS(OP_add_float, a + b)
                ON_FLOATS(OP_sub_float, a - b)
                ON_FLOATS(OP_mul_float, a * b)
                ON_FLOATS(OP_div_float, a / b)
                ON_FLOATS(OP_min_float, (a < b) | (a != a) ? a : b)
                ON_FLOATS(OP_max_float, (a > b) | (a != a) ? a : b)
                ON_FLOATS(OP_lt_float, (a < b) & 1)
                ON_FLOATS(OP_le_float, (a <= b) & 1)
                ON_FLOATS(OP_eq_float, (a == b) & 1)
                ON_FLOATS(OP_sqrt, sqrt(a))
                ON_FLOATS(OP_floor, floor(a))
                ON_FLOATS(OP_ceil, ceil(a))
                ON_FLOATS(OP_rint, rint(a))
                ON_FLOATS(OP_trunc, trunc(a))
                ON_FLOATS(OP_exp, vector_exp(a))
                ON_FLOATS(OP_erf, vector_erf(a))
                ON_FLOATS(OP_tanh, vector_tanh(a))

                case OP_div_int: EACH_LANE {
                    const int a = as[lane], b = bs[lane];
                    to[lane] = b == 0 ? 0 : b == -1 ? (int)(0u - a) : a / b;
                } break;
                case OP_to_half: EACH_LANE to[lane] = half_to_bits(as_float(as[lane])); break;
                case OP_from_half: EACH_LANE to[lane] = as_int(bits_to_half(as[lane])); break;
                default:
                    if (op < WIDE) EACH_LANE to[lane] = as_int(float_function(op, as_float(as[lane]), as_float(bs[lane])));
#if HAS_INT64
                    else {
                        int *const to_high = REGISTER(word), *const as_high = REGISTER(next[5]), *const bs_high = REGISTER(next[6]);
                        EACH_LANE {
                            const ulong result = wide_result(op, JOINED_WORDS(as[lane], as_high[lane]), JOINED_WORDS(bs[lane], bs_high[lane]));
                            to[lane] = (int)result;
                            to_high[lane] = (int)(result >> 32);
                        }
                    }
#endif
            }
        }
    }
}
