"""An emulator of PTX, behind a stand-in for the CUDA driver. docs/development.md says what it can show."""
