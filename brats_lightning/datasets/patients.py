"""Which cases are one person, and whether a network has seen that person."""

import hashlib
import re
from collections.abc import Sequence
from typing import TypedDict

from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.datasets.fingerprints import ScanFingerprint, find_matches
from brats_lightning.datasets.format1_signatures import find_signature_matches
from brats_lightning.datasets.volume import CaseMetadata
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_names


class PatientFingerprint(TypedDict):
    """What a checkpoint keeps of a case: enough to recognise the patient, but no name and no image.

    A format-1 checkpoint has a `signature` instead of `scans`.
    """

    patient: str
    scans: ScanFingerprint
    signature: str


def create_fingerprint(metadata: CaseMetadata) -> PatientFingerprint:
    return {"patient": _hash_name(metadata.case.patient), "scans": metadata.fingerprint, "signature": ""}


def find_duplicates(cases: Sequence[CaseMetadata]) -> list[tuple[int, int]]:
    """The index pairs of cases that hold the same scan."""
    fingerprints = [metadata.fingerprint for metadata in cases]
    return [(first, second) for first, second in find_matches(fingerprints, fingerprints) if first < second]


def group_patients(cases: Sequence[CaseMetadata]) -> dict[str, str]:
    """Each case's patient, after joining those who share a scan. A group takes its first name in sort order."""
    names = {metadata.case.patient.casefold(): metadata.case.patient for metadata in reversed(cases)}
    if duplicates := find_duplicates(cases):
        from scipy.cluster.hierarchy import DisjointSet  # Slow to import, and most datasets have no duplicates.

        groups = DisjointSet(names)
        for pair in duplicates:
            groups.merge(*(cases[index].case.patient.casefold() for index in pair))
        names = {key: names[min(group)] for group in groups.subsets() for key in group}
    return {metadata.case.id: names[metadata.case.patient.casefold()] for metadata in cases}


def find_cases_of_patients(cases: Sequence[CaseMetadata], known: Sequence[PatientFingerprint]) -> set[str]:
    """The ids of the cases whose patient is among `known`, by scan or by name."""
    if not known:
        return set()
    matches = list(find_matches([metadata.fingerprint for metadata in cases], [item["scans"] for item in known]))
    if old := [index for index, item in enumerate(known) if item["signature"]]:
        signed = [index for index, metadata in enumerate(cases) if metadata.signature]
        pairs = find_signature_matches([cases[i].signature for i in signed], [known[i]["signature"] for i in old])
        matches += [(signed[first], old[second]) for first, second in pairs]
    hashes = [_hash_name(metadata.case.patient) for metadata in cases]
    # Names such as 1 or p07 recur in unrelated datasets. They count once a scan shows that this is the same one.
    is_same_dataset = any(hashes[first] == known[second]["patient"] for first, second in matches)
    known_hashes, indices, namesakes = {item["patient"] for item in known}, {first for first, _ in matches}, []
    for index, metadata in enumerate(cases):
        if hashes[index] in known_hashes and index not in indices:
            if is_same_dataset or _has_unique_name(metadata):
                indices.add(index)
            else:
                namesakes.append(metadata.case.id)
    if namesakes:
        logger.info(
            f"{format_names(namesakes)} share only a short name with the model's patients, so they count as others. "
            "If they are the same people, include the earlier scans in the dataset."
        )
    patient_of = group_patients(cases)
    patients = {patient_of[cases[index].case.id] for index in indices}
    return {case_id for case_id, patient in patient_of.items() if patient in patients}


def _hash_name(patient: str) -> str:
    return hashlib.sha256(patient.casefold().encode()).hexdigest()[:16]


def _has_unique_name(metadata: CaseMetadata) -> bool:
    """An edition's name, or one with a number as long as a medical record's."""
    editions, patient = parse_case_id(metadata.case.id)
    return (bool(editions) and patient == metadata.case.patient) or bool(
        re.search(r"[1-9]\d{5}", metadata.case.patient)
    )
