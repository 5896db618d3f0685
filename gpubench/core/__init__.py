"""The TensorFlow side. Imported in the worker process only."""
