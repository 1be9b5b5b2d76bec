"""The brightness of a phantom's tissues in each modality."""

from brats_lightning.presets.tasks import GLIOMA

MODALITIES = GLIOMA.modalities
WHITE_MATTER, GREY_MATTER, FLUID = (0.75, 0.7, 0.35, 0.45), (0.55, 0.55, 0.5, 0.55), (0.2, 0.2, 1.0, 0.15)
SKULL, SCALP = (0.12, 0.12, 0.1, 0.1), (1.1, 1.1, 0.7, 0.9)
# From the outside in, with the range of each layer's radius as a fraction of the tumour's.
TUMOUR_LAYERS = {"oedema": (1, 1), "enhancing": (0.6, 0.75), "necrosis": (0.3, 0.42)}
# Each is a ball at the tumour's edge.
SEPARATE_CLASSES = ("cavity", "cyst")
CLASSES = {
    "oedema": (0.5, 0.5, 0.8, 0.95),
    "enhancing": (0.5, 1.15, 0.7, 0.8),
    "necrosis": (0.3, 0.3, 0.95, 0.65),
    "cavity": (0.1, 0.1, 1.4, 0.3),
    "cyst": (1.0, 0.9, 1.3, 1.2),
    "target": (0.6, 1.7, 0.6, 0.7),
}
