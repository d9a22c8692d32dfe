"""Overlays, cutouts and contact sheets. Only `matting` and `regions` need OpenCV."""
