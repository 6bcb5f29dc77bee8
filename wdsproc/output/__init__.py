"""The output folder: recipe, receipts, indexes and dataset card."""
