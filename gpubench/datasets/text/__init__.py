"""Texts for language models: their files and tokenizers."""
