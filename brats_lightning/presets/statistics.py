"""Input-check statistics of 23 BraTS glioma cases, from `benchmarks/input_checks.py --print_statistics`."""

from typing import Any

# A `TrainingStatistics`. Format-1 checkpoints, which store none, get these.
GLIOMA_STATISTICS: Any = {
    "case_counts": {"t1": 23, "t1ce": 23, "t2": 23, "flair": 23},
    "volumes_ml": {"t1": 1352.58, "t1ce": 1352.9, "t2": 1352.83, "flair": 1344.06},
    "skull_score_ranges": {"t1": [0.0, 0.04], "t1ce": [0.0, 0.06], "t2": [0.0, 0.04], "flair": [0.02, 0.17]},
    "profiles": {
        "t1": [-2.36, -1.4, -0.56, 0.14, 0.72, 1.11, 1.47, 1.87, -0.24, -0.34],
        "t1ce": [-2.2, -1.13, -0.47, 0.04, 0.52, 0.87, 1.6, 4.51, 0.62, 0.08],
        "t2": [-1.28, -0.87, -0.64, -0.28, 0.39, 1.39, 2.5, 3.61, 0.32, 0.5],
        "flair": [-2.18, -1.15, -0.46, -0.03, 0.39, 1.02, 2.36, 3.6, -0.07, 0.07],
    },
    "profile_spreads": {
        "t1": [0.31, 0.11, 0.14, 0.1, 0.06, 0.16, 0.23, 0.36, 0.1, 0.15],
        "t1ce": [0.44, 0.08, 0.12, 0.08, 0.11, 0.17, 0.31, 1.45, 0.33, 0.3],
        "t2": [0.35, 0.11, 0.09, 0.06, 0.14, 0.13, 0.18, 0.58, 0.15, 0.11],
        "flair": [0.46, 0.2, 0.07, 0.12, 0.12, 0.15, 0.69, 0.95, 0.14, 0.2],
    },
    "correlations": {
        "t1/t1ce": 0.6,
        "t1/t2": -0.72,
        "flair/t1": 0.03,
        "t1ce/t2": -0.51,
        "flair/t1ce": 0.03,
        "flair/t2": 0.23,
    },
    "detail_correlations": {
        "t1/t1ce": 0.38,
        "t1/t2": -0.54,
        "flair/t1": 0.07,
        "t1ce/t2": -0.39,
        "flair/t1ce": -0.03,
        "flair/t2": 0.02,
    },
    "detail_spreads": {
        "t1/t1ce": 0.12,
        "t1/t2": 0.11,
        "flair/t1": 0.09,
        "t1ce/t2": 0.11,
        "flair/t1ce": 0.07,
        "flair/t2": 0.18,
    },
}
# Accepts scans with or without a skull.
GLIOMA_STATISTICS_WITH_SKULL: Any = GLIOMA_STATISTICS | {
    "skull_score_ranges": {name: [0.0, 1.0] for name in GLIOMA_STATISTICS["skull_score_ranges"]}
}
