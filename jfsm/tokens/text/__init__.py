"""From text to ids, by the tokenizer that a vocabulary was read from."""
