import pytest
import yaml

from brats_lightning import BratsError, Region, Task
from brats_lightning.datasets.task_loading import load_task
from brats_lightning.presets.tasks import PRESETS, is_preset, merge_tasks


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_yaml_with_sorted_keys(name):
    restored = Task.from_dict(yaml.safe_load(yaml.safe_dump(PRESETS[name].to_dict())))
    assert restored == PRESETS[name]
    assert is_preset(restored)


@pytest.mark.parametrize(
    ("classes", "regions"),
    [
        ({10: "core", 20: "rim", 30: "ignore"}, {"all": ["core", "rim"]}),
        ({"background": 0, "rim": 20, "core": 10, "ignore": 30}, {"all": [10, 20]}),
        ({"10": "core", "20": "rim", "30": "ignore"}, [{"all": ["core", 20]}]),
    ],
)
def test_classes_may_be_written_either_way_round(classes, regions):
    task = Task.from_dict({"modalities": "dwi", "classes": classes, "regions": regions})
    values = (10, "core"), (20, "rim"), (30, "ignore")
    assert task == Task(["dwi"], ["core", "rim"], [Region("all", ["core", "rim"])], label_values=values)
    assert [region.name for region in task.output_regions] == ["all", "rim"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modalities: [a]", "needs modalities and classes"),
        ("modalities: [a]\nclasses: [b]\nregion: {}", "'region'"),
        ("modalities: [a, A]\nclasses: [b]", "distinct modalities"),
        ("modalities: [a]\nclasses: [b]\nregions: {r: [c]}", "region r must list"),
        ("modalities: [a]\nclasses: [b]\nregions: [r]", "malformed"),
        ("modalities: [a]\nclasses: {0: b}", "background"),
        ("modalities: [a]\nclasses: {b: 1, c: 1}", "distinct"),
        ("modalities: [a]\nclasses: ['=cmd()']", "letters"),
        ("modalities: [a]\nclasses: [b]\nvoxel_size_mm: .inf", "voxel_size_mm"),
        ("modalities: [a", "invalid"),
    ],
)
def test_an_invalid_task_names_its_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "task.yaml").write_text(text)
    with pytest.raises(BratsError, match=rf"(?s)(?=.*task\.yaml).*{message}"):
        load_task(tmp_path / "task.yaml")


def test_merged_presets_unite_regions_and_unrelated_ones_are_refused():
    merged = merge_tasks([PRESETS["ped"], PRESETS["met"]])
    regions = {region.name: set(region.classes) for region in merged.regions}
    assert (regions["TC"], regions["RC"]) == ({"necrosis", "enhancing", "cyst"}, {"cavity"})
    assert is_preset(merged)
    with pytest.raises(BratsError, match="unrelated classes"):
        merge_tasks([PRESETS["gli"], PRESETS["men-rt"]])
