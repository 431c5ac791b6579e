"""Datasets in their public layouts, reflection synthesis, and the training sample stream."""
