"""One device: the scheduler, the model, and the loop between them."""
