"""Which cases a trained model may be scored on."""

from collections.abc import Callable, Sequence

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.patients import find_cases_of_patients
from brats_lightning.datasets.source import EXCLUDE_ADVICE
from brats_lightning.datasets.volume import CaseMetadata
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.runs.checkpoint import CheckpointMetadata, get_seen_patients
from brats_lightning.utils.errors import BratsError, raise_data_errors
from brats_lightning.utils.logging import logger
from brats_lightning.utils.parallel import partition_errors, return_data_errors
from brats_lightning.utils.text import format_count

CaseSelector = Callable[[Sequence[CheckpointMetadata], Sequence[CaseMetadata]], set[str]]


def select_checked_cases(segmenter: Segmenter, cases: Sequence[CaseMetadata], select_cases: CaseSelector) -> list[Case]:
    """The selected cases. One that the model refuses is an error, since scores without it would be biased."""

    def check_case(metadata: CaseMetadata) -> Case:
        segmenter.check_modalities(metadata.case)
        segmenter.check_input(metadata)
        return metadata.case

    case_ids = select_cases([member.metadata for member in segmenter.members], cases)
    results = [return_data_errors(check_case)(metadata) for metadata in cases if metadata.case.id in case_ids]
    selected, errors = partition_errors(results)
    raise_data_errors(errors, EXCLUDE_ADVICE)
    return selected


def select_unseen_cases(models: Sequence[CheckpointMetadata], cases: Sequence[CaseMetadata]) -> set[str]:
    seen = find_cases_of_patients(cases, [patient for model in models for patient in get_seen_patients(model)])
    if len(seen) == len(cases):
        raise BratsError(
            f"The checkpoint has trained or validated on the patient of every labelled case here ({len(seen)}). "
            "Give other cases with --data.root."
        )
    logger.info(
        f"Leaving out {format_count(len(seen), 'case')} of patients that the checkpoint trained or validated on."
    )
    return {metadata.case.id for metadata in cases} - seen


def select_validation_cases(models: Sequence[CheckpointMetadata], cases: Sequence[CaseMetadata]) -> set[str]:
    held_out = find_cases_of_patients(cases, [patient for model in models for patient in model["validated_on"]])
    held_out -= find_cases_of_patients(cases, [patient for model in models for patient in model["trained_on"]])
    if not held_out:
        raise BratsError("None of the checkpoint's validation cases is here. Give their directory with --data.root.")
    return held_out
