"""The ops that make features from samples. They work in float32, on one channel."""
