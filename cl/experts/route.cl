// Chooses a row's experts, and gives each its share: a softmax over the logits of its rivals.
#if GROUP_SIZE > 1
typedef Choice Shared;
#endif

INLINE float logit_of(GROUP_SPACE const Choice *choice, int expert) {
    const int key = ((GROUP_SPACE const int *)choice->keys)[expert];
    return key < 0 ? -as_float(-key) : as_float(key);
}

INLINE float share_of(GROUP_SPACE const Choice *choice, int slot) {
    const float own = logit_of(choice, choice->experts[slot]);
    const float top = RIVALS_ARE_NEAR ? own : logit_of(choice, choice->experts[0]);
    float total = 0.0f;
    NO_UNROLL for (int at = 0; at < (RIVALS_ARE_CHOSEN ? CHOSEN : EXPERTS); at++) {
        const float other = logit_of(choice, RIVALS_ARE_CHOSEN ? choice->experts[at] : at);
        int is_left_out = RIVALS_ARE_NEAR && (own - other) / MOST(fabs(other), own) > NEAR;
        for (int earlier = 0; RIVALS_ARE_NEAR && earlier < slot; earlier++) is_left_out |= choice->experts[earlier] == at;
        total += is_left_out ? 0.0f : exp(other - top);
    }
    return exp(own - top) / total;
}

KERNEL(route) {
    UNPACK_ARGUMENTS();
#if GROUP_SIZE > 1
    LOCAL_MEMORY(choice);
#else
    Choice choice[1];
#endif
    AWAIT_INPUTS();
    const int row = GROUP_ID;
    choose_experts(ARGUMENTS, row, choice);
    NO_UNROLL for (int slot = LOCAL_ID; slot < CHOSEN; slot += GROUP_SIZE) {
        epilogue(ARGUMENTS, row, slot, choice->experts[slot]);
        if (HAS_SHARES) epilogue(ARGUMENTS, row, CHOSEN + slot, as_int(share_of(choice, slot)));
    }
}
