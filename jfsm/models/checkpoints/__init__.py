"""Reads and writes a checkpoint's files: where they are, their tensors and their tokenizer."""
