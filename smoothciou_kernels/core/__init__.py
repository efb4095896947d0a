"""What lies between the public calls and the kernels. Nothing here is public."""
