"""One row for each task of YOLO."""
