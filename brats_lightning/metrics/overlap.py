"""Scores from voxel counts."""


def compute_overlap_scores(
    true_positives: int, prediction_size: int, target_size: int, voxel_count: int
) -> dict[str, float]:
    """By the BraTS conventions: 1 where both masks are empty, 0 where one is. `voxel_count` is the whole image's."""
    union = prediction_size + target_size - true_positives

    def divide(numerator: int, denominator: int) -> float:
        return numerator / denominator if denominator else float(not union)

    return {
        "dice": divide(2 * true_positives, prediction_size + target_size),
        "precision": divide(true_positives, prediction_size),
        "sensitivity": divide(true_positives, target_size),
        "specificity": (voxel_count - union) / (voxel_count - target_size) if voxel_count > target_size else 1.0,
        "iou": divide(true_positives, union),
    }
