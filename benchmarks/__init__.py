"""Measurements of speed and memory. Run them from the checkout, on a quiet machine."""
