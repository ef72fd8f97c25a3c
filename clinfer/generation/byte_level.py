"""The alphabet of GPT-2's kind of tokenizer, which has a letter for each byte."""

# The bytes that cannot be printed are spelled with the letters from 256 on.
_HIDDEN_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))


def spelled_bytes(letters: str) -> bytes:
    return letters.translate(_HIDDEN_BYTES).encode("latin-1", "replace")
