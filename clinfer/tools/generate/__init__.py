"""Text from a decoder model: its folder, tokenizer, chat template and replies."""
