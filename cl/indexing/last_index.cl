// Raises each slot of a table to the last index that names it. A maximum does not depend on who comes first.
// A slot outside the table has failed its check already.
KERNEL(last_index) {
    UNPACK_ARGUMENTS();
    const int first = GLOBAL_ID * span;
    for (int index = first; index < LEAST(first + span, items); index++) {
        const int slot = slot_at(ARGUMENTS, index);
        if (slot >= 0 && slot < slots) atomic_max(TABLE_POINTER + slot, index);
    }
}
