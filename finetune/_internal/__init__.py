"""Process-level utilities: logging, output files, threads and loading TensorFlow."""
