"""Connected components of a 3D mask."""

import numpy as np


def label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """The 26-connected components, numbered from 1 in C order as `scipy.ndimage.label` does, and their count."""
    import cc3d  # Most commands that import this module never call it.

    if not mask.any():
        return np.zeros(mask.shape, np.uint8), 0
    # As uint8: cc3d numbers a boolean array's components in another order, and raises on some thin ones.
    return cc3d.connected_components(np.ascontiguousarray(mask).view(np.uint8), connectivity=26, return_N=True)
