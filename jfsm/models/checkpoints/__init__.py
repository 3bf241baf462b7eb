"""Reads a checkpoint: where its files are, its config, its tensors and its tokenizer."""
