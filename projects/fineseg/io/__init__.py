"""Reading and writing images, masks and output files."""
