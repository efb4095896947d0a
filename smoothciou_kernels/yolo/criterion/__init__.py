"""What stands in for Ultralytics' criterion."""
