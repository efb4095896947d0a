"""What stands in for hardware in the tests: an emulated GPU, and other builds of the extension."""
