"""The parts of DETR's loss, which first matches queries to objects."""
