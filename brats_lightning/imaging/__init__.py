"""NIfTI files, voxel grids and array geometry."""
