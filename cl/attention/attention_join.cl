// Joins what the groups of attention_split left, where they cannot meet. A work-item takes a quad of one head.
KERNEL(attention_join) {
    UNPACK_ARGUMENTS();
    const uint item = GLOBAL_ID, task = item / (HEADS * VALUE_QUADS), h = item / VALUE_QUADS % HEADS, quad = item % VALUE_QUADS;
    if (task >= tasks) return;
    JOIN(PARTS_OF(task), splits, *)
    FINISH(task / queries * HEADS + h, task % queries, 4 * quad, sum, whole);
}
