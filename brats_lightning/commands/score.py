"""`brats validate` and `brats test`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from brats_lightning.commands.launching import Checkpoints, launch_on_devices, to_checkpoint_paths
from brats_lightning.datasets.cache import Cache
from brats_lightning.datasets.source import EXCLUDE_ADVICE, DataSource, select_labelled_cases
from brats_lightning.inference.held_out import (
    CaseSelector,
    select_checked_cases,
    select_unseen_cases,
    select_validation_cases,
)
from brats_lightning.inference.scoring import score_cases
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.metrics.scores import ScoreRow
from brats_lightning.metrics.summary import print_scores
from brats_lightning.presets.rules import RulesYear
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runs.outputs import check_score_output
from brats_lightning.runtime.cluster import DeviceConfig
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import raise_data_errors
from brats_lightning.utils.parallel import map_collecting_errors


def _create_command(title: str, select_cases: CaseSelector, summary: str) -> Callable[..., list[ScoreRow]]:
    def command(
        ckpt_path: Checkpoints,
        *,
        data: DataSource = DataSource(),  # noqa: B008
        output: Path | None = None,
        rules: RulesYear | None = None,
        flips: bool = False,
        cleanup: bool = True,
        input_checks: bool = True,
        window: int | None = None,
        trainer: DeviceConfig = DeviceConfig(),  # noqa: B008
    ) -> list[ScoreRow]:
        """{summary}

        Args:
            ckpt_path: A checkpoint, or several as an ensemble.
            data: The cases. By default, those of the run that the checkpoint lies in.
            output: The score file to write.
            rules: The year whose lesion-wise rules apply. By default, each edition's own.
            flips: Average over every mirroring of the input.
            cleanup: Remove the components that the network is unsure of.
            input_checks: Refuse cases that are unlike the training data.
            window: Apply the network in windows of this side, to save memory.
            trainer: Devices and precision.
        """
        paths = to_checkpoint_paths(ckpt_path)
        segmenter = Segmenter(paths, flips, cleanup, window, device="cpu", input_checks=input_checks)
        run = RunDirectory.find_by_checkpoint(paths[0])
        source = run.resolve_data_source(data) if run else data
        cases = segmenter.find_cases(source)
        if output:
            source.check_output_outside_dataset(cases, Path(output), "--output")
            check_score_output(Path(output))
        cases = select_labelled_cases(cases)
        read_volume = partial(Cache(source.cache_dir).read_volume, volume_format=segmenter.get_volume_format(cases))
        metadata, errors = map_collecting_errors(lambda case: read_volume(case).metadata, cases, "Checking")
        raise_data_errors(errors, EXCLUDE_ADVICE)
        cases = select_checked_cases(segmenter, metadata, select_cases)
        with launch_on_devices(segmenter, trainer):
            scores = score_cases(segmenter, cases, read_volume, rules_year=rules)
        written_paths = scores.write(Path(output)) if output and get_process_rank() == 0 else []
        print_scores(title, scores.rows, written_paths)
        return scores.rows

    command.__doc__ = (command.__doc__ or "").format(summary=summary)
    return command


validate = _create_command(
    "Validation", select_validation_cases, "Score a checkpoint on the patients that it was validated on."
)
test = _create_command(
    "Test", select_unseen_cases, "Score on every labelled case whose patient no checkpoint has seen."
)
