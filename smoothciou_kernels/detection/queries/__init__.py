"""The loss of the DETR family, on plain tensors: `matcher` pairs queries with objects, and `set_loss` scores them."""
