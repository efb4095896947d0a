"""The commands `train`, `bench` and `info`. Each has a `main(words)`."""
