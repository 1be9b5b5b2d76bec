"""From the cache to augmented batches on the training device."""
