"""YOLO's criterion, which scores every anchor. `pytorch` and `triton` compute the same, and `criterion` picks one."""
