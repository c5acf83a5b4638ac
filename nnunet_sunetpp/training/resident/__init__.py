"""Device-resident training: batches are sampled and augmented in the memory of the device."""
