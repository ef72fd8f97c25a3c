// Biases, penalises and forbids tokens; clinfer/ir/filtering.py says how. A group owns SPAN tokens of a row: it goes through
// all the rules and the whole text, notes what concerns its own, and then writes their logits.
#define RULE(index, field) RULE_AT(HEAD + (index) * RECORD + (field))
#define IS_OWN(token) ((uint)(token) - (uint)first < (uint)SPAN)

INLINE float bias_of(PARAMETERS, int row, int length, int rule) {
    const int start = HEAD + RULE_AT(2) * RECORD + RULE(rule, PREFIX_START), size = RULE(rule, PREFIX_SIZE);
    int applies = length >= RULE(rule, SINCE) && length < RULE(rule, UNTIL) && size <= length;
    for (int at = 0; at < size && applies; at++) applies = RULE_AT(start + at) == TEXT_AT(length - size + at);
    return applies ? as_float(RULE(rule, BIAS)) : 0.0f;
}

KERNEL(filter_logits) {
    UNPACK_ARGUMENTS();
    GROUP_SPACE float biases[SPAN];
    GROUP_SPACE uchar is_seen[SPAN], is_banned[SPAN];  // work-items that meet here all write 1
    const int me = LOCAL_ID, spans = (count + SPAN - 1) / SPAN, row = GROUP_ID / spans, first = GROUP_ID % spans * SPAN;
    const int length = length_of(ARGUMENTS, row);
    const int ngram = RULE_AT(1), rules = RULE_AT(2);
    const float penalty = as_float(RULE_AT(0));
    const int has_mask = rules > 0 && RULE(0, TOKEN) == MASK;
    const int mask = has_mask ? HEAD + rules * RECORD + RULE(0, PREFIX_START) : 0;
    const int words = has_mask ? RULE(0, PREFIX_SIZE) : 0;
    for (int at = me; at < SPAN; at += GROUP_SIZE) {
        const int word = (first + at) / 32;
        biases[at] = 0.0f, is_seen[at] = 0;
        is_banned[at] = word < words ? !(RULE_AT(mask + word) >> (first + at) % 32 & 1) : has_mask;
    }
    MEET();

    for (int rule = me; rule < rules; rule += GROUP_SIZE) {
        const int token = RULE(rule, TOKEN);
        if (!IS_OWN(token) || (rule > 0 && RULE(rule - 1, TOKEN) == token)) continue;  // its first rule sums them all
        float sum = 0.0f;
        for (int next = rule; next < rules && RULE(next, TOKEN) == token; next++) sum += bias_of(ARGUMENTS, row, length, next);
        biases[token - first] = sum;
    }
    for (int at = me; at < length; at += GROUP_SIZE) {
        const int token = TEXT_AT(at);
        if (!IS_OWN(token)) continue;
        is_seen[token - first] = 1;
        int repeats = ngram > 0 && at >= ngram - 1;
        for (int back = 1; back < ngram && repeats; back++) repeats = TEXT_AT(at - back) == TEXT_AT(length - back);
        if (repeats) is_banned[token - first] = 1;
    }
    MEET();

    for (int at = me; at < LEAST(SPAN, count - first); at += GROUP_SIZE) {
        float score = logit(ARGUMENTS, row, first + at) + biases[at];
        if (is_seen[at]) score = score < 0.0f ? score * penalty : score / penalty;
        RESULT_POINTER[row * count + first + at] = as_int(is_banned[at] ? -INFINITY : score);
    }
}
