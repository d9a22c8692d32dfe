"""Reference implementations of BIoU, mBA and clDice, with OpenCV and scikit-image."""

import cv2
import numpy as np
from skimage.morphology import skeletonize


def compute_boundary_iou(predicted, target):
    width = max(round(0.02 * np.hypot(*target.shape)), 1)
    square = np.ones((3, 3), np.uint8)
    predicted_band, target_band = (
        mask & (cv2.erode(mask.view(np.uint8), square, iterations=width, borderValue=0) == 0)
        for mask in (predicted, target)
    )
    union = (predicted_band | target_band).sum()
    return (predicted_band & target_band).sum() / union if union else 1


def compute_boundary_accuracy(predicted, target):
    accuracies = []
    for step in range(5):
        radius = 1 + int((sum(target.shape) / 300 - 1) / 5 * step)
        disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
        band = cv2.morphologyEx(target.view(np.uint8), cv2.MORPH_GRADIENT, disk) > 0
        correct = predicted == target
        accuracies.append((correct[band] if band.any() else correct).mean())
    return np.mean(accuracies)


def compute_centerline_dice(predicted, target):
    if not (predicted.any() and target.any()):
        return float(predicted.any() == target.any())
    precision, recall = target[skeletonize(predicted)].mean(), predicted[skeletonize(target)].mean()
    return 2 * precision * recall / (precision + recall) if precision + recall else 0


REFERENCE_METRICS = {
    "BIoU": compute_boundary_iou,
    "mBA": compute_boundary_accuracy,
    "clDice": compute_centerline_dice,
}
