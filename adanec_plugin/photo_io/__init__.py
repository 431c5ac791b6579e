"""Image reading, resizing and writing, shared by training, evaluation and inference."""
