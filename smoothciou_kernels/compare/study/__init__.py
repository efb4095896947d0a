"""What a study consists of, and the training of its runs."""
