// The operands of every attention kernel. A `head` counts over (batch, head); HEAD_SIZE and VALUE_SIZE
// are multiples of four, and `k_sharing` heads share one of the keys'. The softmax is taken block by block
// against a running maximum, so memory does not grow with the square of the length.
#define ROW_OF(name, head, token) \
    (name##_offset + (head) / heads * name##_batch_stride + (head) % heads / name##_sharing * name##_head_stride + \
     (token) * name##_token_stride)

// Keys outside these score minus infinity. Neither falls from one query to the next.
// Those past the last query's end are never read, since the spare rows of a cache may hold NaN.
#if SPANNED
#define FIRST_KEY(head, query) clamp_address(first_key(ARGUMENTS, head, query), keys - 1)
#define KEY_END(head, query) clamp_address(key_end(ARGUMENTS, head, query), keys)
#else
#define FIRST_KEY(head, query) 0
#define KEY_END(head, query) keys
#endif

// While every score so far is minus infinity, subtracting the maximum would give NaN.
#define SAFE_MAXIMUM(top) ((top) == -INFINITY ? 0.0f : (top))

// A row of masked scores has a total of zero, and a row with a NaN a total of NaN.
#if ZERO_UNDEFINED
#define NORMALIZED(sums, total) ((total) > 0.0f ? (sums) * (1.0f / (total)) : 0.0f)
#elif SPANNED
#define NORMALIZED(sums, total) ((total) == 0.0f ? 0.0f : (sums) * (1.0f / (total)))
#else
#define NORMALIZED(sums, total) ((sums) * (1.0f / (total)))
#endif

#define EPILOGUE(head, query, col, values) \
    epilogue(ARGUMENTS, ((head) / heads * queries + (query)) * heads + (head) % heads, col, values)
