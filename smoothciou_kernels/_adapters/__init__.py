"""What the adapters share: attaching our loss to a model, and comparing it with the model's own."""
