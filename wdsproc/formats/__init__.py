"""Other layouts in and out, the training reader and the report."""
