import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from brats_lightning.datasets.editions import EDITIONS
from brats_lightning.datasets.labels import create_label_image, read_labels
from tests.helpers import save

# The file values of each edition's regions, from the challenge's own descriptions.
FROM_2023 = {"WT": [1, 2, 3], "TC": [1, 3], "ET": [3]}
REGION_VALUES = {
    **{name: {"WT": [1, 2, 4], "TC": [1, 4], "ET": [4]} for name in ("2017", "2018", "2019", "2020", "2021", "tcia")},
    **dict.fromkeys(["2023", "ssa", "goat", "2023-men", "2023-ped"], FROM_2023),
    "2024": FROM_2023 | {"RC": [4], "NETC": [1], "SNFH": [2]},
    "met": FROM_2023 | {"RC": [4]},
    "2024-ped": {"WT": [1, 2, 3, 4], "TC": [1, 2, 3], "ET": [1], "NETC": [2], "CC": [3], "ED": [4]},
    "men-rt": {"GTV": [1]},
    "msd": {"WT": [1, 2, 3], "TC": [2, 3], "ET": [3]},
}


@pytest.mark.parametrize("name", EDITIONS)
@settings(max_examples=15)
@given(data=st.data())
def test_regions_and_values_round_trip_in_every_edition(tmp_path_factory, name, data):
    edition, expected = EDITIONS[name], REGION_VALUES[name]
    allowed_values = sorted({0}.union(*expected.values()))
    values = data.draw(arrays(np.uint8, (3, 4, 2), elements=st.sampled_from(allowed_values), fill=st.nothing()))
    path = save(tmp_path_factory.getbasetemp() / "round-trip.nii", values)
    labels, _ = read_labels(path, edition)
    assert set(edition.task.region_names) == set(expected)
    for region in edition.task.regions:
        np.testing.assert_array_equal(edition.task.compute_mask(labels, region), np.isin(values, expected[region.name]))
    np.testing.assert_array_equal(create_label_image(labels, edition, path).dataobj, values)
