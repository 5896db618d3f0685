"""Ways to feed examples. Each gives per-replica batches of (uint8 images, labels)."""
