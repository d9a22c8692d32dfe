"""Inference on images, directories and videos."""

OUTPUT_KINDS = ("mask", "soft", "cutout", "overlay", "coco")
FORMAT_SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}  # by image format
