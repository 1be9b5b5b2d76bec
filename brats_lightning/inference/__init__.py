"""A volume in, a label map out."""
