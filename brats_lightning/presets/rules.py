"""Each year's lesion-wise scoring rules, as data. docs/scores.md describes the steps that the fields control."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from brats_lightning.presets.tasks import POST_TREATMENT
from brats_lightning.task import Region
from brats_lightning.utils.errors import BratsError

RulesYear = Literal[2023, 2024, 2025, 2026]
RULES_YEARS = get_args(RulesYear)
CUSTOM_COHORT = "custom"
COHORTS = ("GLI", "MEN", "MEN-RT", "MET", "PED", "SSA", "GoAT", CUSTOM_COHORT)


class RegionRules(NamedTuple):
    """How one region's mask is split into lesions.

    Attributes:
        dilation: Voxels that are connected after this many 18-neighbour dilations form one group.
        size_threshold: True lesions of at most this many mm3 are not scored.
        neighbours: Lesions that touch the same group of one of these regions are joined, in this order.
    """

    dilation: int = 0
    size_threshold: float = 0
    neighbours: tuple[Region, ...] = ()


class SizeClasses(NamedTuple):
    """A true lesion is large from `min_large_mm3`, and is detected if its match has at least `min_dice`."""

    min_large_mm3: float
    min_dice: float


@dataclass(frozen=True)
class RuleSet:
    """The rules of one cohort in one year. The defaults are those of 2023.

    Attributes:
        default: The rules of every region that `regions` doesn't name.
        prediction_size_unit: If set, the prediction is grouped and joined as the truth is, and loses its groups of at
            most `size_threshold` in this unit. Otherwise its lesions are its connected components.
        matching: "union" scores a true lesion against all predicted lesions that overlap its dilated mask.
        hd95_penalty: The HD95 of a miss or a false positive. None is the image's diagonal in voxels.
        hd95_definition: Area-weighted and the larger direction, or border voxels with both directions pooled.
        nsd_tolerances: The tolerance in mm of each NSD column. None is the smallest spacing.
        reverses_spacing: Distances use the spacing of z for x, and that of x for z.
        empty_is_nan: A region without lesions scores NaN, and not Dice 1.
        size_classes: If set, only large lesions enter the means, and each size class gets counts and an F1.
    """

    name: str = ""
    default: RegionRules = field(default_factory=RegionRules)
    regions: Mapping[str, RegionRules] = field(default_factory=dict, hash=False)
    prediction_size_unit: Literal["voxels", "mm3"] | None = None
    matching: Literal["union", "one_to_one"] = "union"
    penalizes_misses: bool = True
    penalizes_false_positives: bool = True
    hd95_penalty: float | None = 374.0
    hd95_definition: Literal["weighted", "pooled"] = "weighted"
    nsd_tolerances: Mapping[str, float | None] = field(default_factory=lambda: {"lesion_nsd": 1.0}, hash=False)
    reverses_spacing: bool = False
    empty_is_nan: bool = False
    has_f1: bool = False
    size_classes: SizeClasses | None = None

    def get_region_rules(self, region_name: str) -> RegionRules:
        return self.regions.get(region_name, self.default)


def _get_regions(*names: str) -> tuple[Region, ...]:
    return tuple(POST_TREATMENT.regions[POST_TREATMENT.region_names.index(name)] for name in names)


_RULES_2023 = {
    **dict.fromkeys(("GLI", "PED", "SSA", "GoAT", CUSTOM_COHORT), RuleSet(default=RegionRules(3, 50))),
    **dict.fromkeys(("MEN", "MEN-RT"), RuleSet(default=RegionRules(1, 50))),
    "MET": RuleSet(default=RegionRules(1, 2)),
}

_BASE_2024 = RuleSet(prediction_size_unit="voxels")
_GLI_DEFAULTS_2024 = replace(_BASE_2024, default=RegionRules(3, 20), hd95_penalty=337.0)
_RULES_2024 = {
    "GLI": replace(
        _GLI_DEFAULTS_2024,
        regions={
            "ET": RegionRules(3, 10, _get_regions("NETC", "RC")),
            "NETC": RegionRules(5, 20, _get_regions("ET", "RC")),
            "RC": RegionRules(5, 20, _get_regions("ET", "NETC")),
            # The organisers meant a dilation of 5, but their script misspells the region's name and so applies 3.
            "SNFH": RegionRules(3, 20, _get_regions("ET", "RC", "NETC")),
        },
    ),
    "MEN": _RULES_2023["MEN"],
    "MEN-RT": RuleSet(
        default=RegionRules(1, 50), prediction_size_unit="mm3", penalizes_false_positives=False, hd95_penalty=None
    ),
    "MET": replace(_BASE_2024, default=RegionRules(1, 2), regions={"ET": RegionRules(1, 2, _get_regions("NETC"))}),
    "PED": replace(_BASE_2024, default=RegionRules(5, 10)),
    "SSA": replace(_BASE_2024, default=RegionRules(3, 50), regions={"ET": RegionRules(3, 50, _get_regions("NETC"))}),
    # The organisers scored a GoAT case by the rules of its source cohort, which is hidden. GLI is assumed.
    "GoAT": _RULES_2023["GLI"],
    CUSTOM_COHORT: _GLI_DEFAULTS_2024,
}

_CHANGES_2025 = {"MET": replace(_RULES_2024["MET"], hd95_penalty=None), "GoAT": _RULES_2024["GLI"]}
_RULES_2025 = {
    cohort: replace(rules, nsd_tolerances={"lesion_nsd": 1.0, "lesion_nsd05": 0.5})
    for cohort, rules in (_RULES_2024 | _CHANGES_2025).items()
}

_BASE_2026 = RuleSet(
    matching="one_to_one",
    hd95_definition="pooled",
    nsd_tolerances={"lesion_nsd": None},
    reverses_spacing=True,
    empty_is_nan=True,
    has_f1=True,
)
_RULES_2026 = {
    **dict.fromkeys(
        COHORTS, replace(_BASE_2026, penalizes_misses=False, penalizes_false_positives=False, hd95_penalty=math.inf)
    ),
    "MET": replace(_BASE_2026, hd95_penalty=373.0, size_classes=SizeClasses(27, 0.2)),
}

_RULES = dict(zip(RULES_YEARS, (_RULES_2023, _RULES_2024, _RULES_2025, _RULES_2026), strict=True))


def get_rules(cohort: str, year: int) -> RuleSet:
    """The rules that scored `cohort` in `year`. If it didn't run that year, the nearest that apply to it."""
    if year not in RULES_YEARS:
        raise BratsError(f"rules must be one of {', '.join(map(str, RULES_YEARS))}, got {year!r}.")
    if cohort not in COHORTS:
        raise BratsError(f"cohort must be one of {', '.join(COHORTS)}, got {cohort!r}.")
    return replace(_RULES[year][cohort], name=f"{year} {cohort}")
