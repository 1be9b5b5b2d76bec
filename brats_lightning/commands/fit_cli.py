"""The LightningCLI of `brats fit`: its options, and the model, data module and Trainer that it builds from them."""

import os
import pkgutil
import time
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, DefaultHelpFormatter, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from brats_lightning.commands.parsing import Parser
from brats_lightning.datasets.auditing import detect_task
from brats_lightning.datasets.source import DataSource
from brats_lightning.datasets.task_loading import load_task
from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.runs.checkpoint import METADATA_KEY, read_checkpoint
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runs.migrations import migrate_settings
from brats_lightning.runtime import cluster
from brats_lightning.training.data.augmentation import Augmentation
from brats_lightning.training.data.datamodule import BratsDataModule
from brats_lightning.training.module import SegmentationModule, resolve_outputs
from brats_lightning.training.network_probe import probe_network
from brats_lightning.training.runner import create_options_error
from brats_lightning.training.trainer_options import (
    UNSUPPORTED_OPTIONS,
    require_supported_strategy,
    resolve_trainer_options,
)
from brats_lightning.training.wandb_logger import RunWandbLogger, WandbOptions
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.files import expand_home

_TRAINER_DEFAULTS = {"num_sanity_val_steps": 0, "enable_model_summary": False}


class _HelpFormatter(DefaultHelpFormatter):
    """Omits the list of every known subclass, which has hundreds of lines, and the options that are refused."""

    def add_argument(self, action: Any) -> None:
        if action.dest.removeprefix("trainer.") not in UNSUPPORTED_OPTIONS:
            super().add_argument(action)

    def _get_help_string(self, action: Any) -> str:
        text, separator, _ = super()._get_help_string(action).partition(", known subclasses:")
        return text + ")" * bool(separator)


class _Parser(Parser, LightningArgumentParser):
    pass


class _ConfigAction(ActionConfigFile):
    """Names the file that is at fault, which jsonargparse wouldn't, and migrates the config of an earlier run."""

    def __call__(self, parser: Any, config: Any, path: Any, option_string: str | None = None) -> None:
        try:
            with Path(path).open("rb") as stream:
                settings = yaml.safe_load(stream)
        except FileNotFoundError:
            raise BratsError(f"The config {path} does not exist. `brats init` writes the standard ones.") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise BratsError(f"The config {path} is not valid YAML (indent it with spaces): {error}") from None
        migrated = migrate_settings(settings) if isinstance(settings, dict) else settings
        super().__call__(parser, config, path if migrated is settings else yaml.safe_dump(migrated), option_string)


class FitCLI(LightningCLI):
    """Builds `model`, `datamodule`, `trainer` and `run`. `Runner` then trains.

    Args:
        args: The command line.
        run_name: What the default run directory's name starts with.
    """

    def __init__(self, args: list[str], run_name: str = "run") -> None:
        self.run_name = run_name
        super().__init__(
            SegmentationModule,
            BratsDataModule,
            args=args,
            run=False,
            save_config_callback=None,  # The run directory holds the config.
            parser_kwargs={
                "prog": "brats fit",
                "usage": "brats fit --config CONFIG [--data.root DIR] [--run_dir DIR] [options]",
                "description": "Train a network, or resume a run.",
                "formatter_class": _HelpFormatter,
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = _Parser(**kwargs)
        parser.add_argument("-c", "--config", action=_ConfigAction, help="A YAML file of these options. They stack.")
        return parser

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=Path | None, help="The run's directory. An unfinished run there resumes.")
        parser.add_argument("--ckpt_path", type=Path | None, help="Resume the run that holds this last.ckpt.")
        parser.add_argument("--weights", type=Path | None, help="Fine-tune: start from this checkpoint's weights.")
        parser.add_argument("--seed_everything", type=int, default=0, help="Decides the weights and the patches.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(BratsDataModule, "data")
        parser.add_lightning_class_args(SegmentationModule, "model")
        parser.add_argument("--wandb", type=WandbOptions, default=WandbOptions())
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # The links keep these from being required or set by hand. `_resolve_defaults` fills them in from the task.
        for name in ("in_channels", "out_channels"):
            parser.link_arguments("data.task", f"model.network.init_args.{name}", compute_fn=lambda _: 1)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        if self.config.ckpt_path and not self.config.run_dir:
            raise BratsError("Give --ckpt_path on the command line, not in a config.")
        if not 0 <= self.config.seed_everything < 2**32:
            raise BratsError(f"--seed_everything must be from 0 to {2**32 - 1}.")

    def before_instantiate_classes(self) -> None:
        for key in ("data.root", "data.split", "data.cache_dir", "data.stage_dir", "weights"):
            if value := self.config[key]:  # Absolute, so that `config.yaml` works from anywhere.
                self.config[key] = list(map(_to_absolute, value)) if isinstance(value, list) else _to_absolute(value)
        if self.config.run_dir and self.config.trainer.default_root_dir:
            raise BratsError("--trainer.default_root_dir holds the default run directory, so it excludes --run_dir.")
        self.run = RunDirectory(self.config.run_dir or self._choose_run_directory())
        self.revision = self.run.get_revision()
        self.stored_settings = self._read_stored_settings()
        self._resolve_defaults(self.config, self.stored_settings)
        self.settings = self._dump_settings(self.config)
        self.config.trainer.logger = self._replace_wandb_loggers(self.config.trainer.logger)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        model, data, given = self.model, self.datamodule, vars(self.config_init.trainer)
        model.network_spec, model.loss_spec = self.settings["model"]["network"], self.settings["model"]["loss"]
        model.is_precision_automatic = given["precision"] is None
        data.seed, data.augmentation = self.config.seed_everything, model.augmentation
        probe = probe_network(model.network, data.input_shape, data.task, model.outputs)
        options = resolve_trainer_options(given, self.run, self.config_init.wandb, probe.has_thin_convolution)
        try:
            trainer = super().instantiate_trainer(**options)
        except (MisconfigurationException, ValueError) as error:
            raise create_options_error(error) from None
        require_supported_strategy(trainer)
        return trainer

    def _read_stored_settings(self) -> dict[str, Any] | None:
        """Those of a run with results in the run directory, with today's defaults for what they don't name."""
        if not self.run.has_results:
            return None
        try:
            config = self.parser.parse_object(self.run.read_settings())
            self._resolve_defaults(config, None)
            return self._dump_settings(config)
        except BratsError as error:
            raise BratsError(f"{self.run.config} can't be resumed: {error}") from None

    def _resolve_defaults(self, config: Namespace, stored_settings: dict[str, Any] | None) -> None:
        """Fill in what follows from the data. A resumed run keeps its own values, whatever today's defaults are."""
        data, model = config.data, config.model
        if stored_settings:
            data.task = data.task or stored_settings["data"]["task"]
            if model.augmentation.low_resolution is None:
                model.augmentation.low_resolution = stored_settings["model"]["augmentation"]["low_resolution"]
        elif config.weights and not data.task:
            data.task = read_checkpoint(config.weights)[METADATA_KEY]["task"]
        model.augmentation.low_resolution = Augmentation(**vars(model.augmentation)).low_resolution_probability
        task = load_task(data.task) or detect_task(DataSource(data.root, data.edition, data.exclude))
        modalities = Preprocessing(**vars(data.preprocessing)).resolve(task).modalities or []
        data.task, data.preprocessing.modalities = task.to_dict(), modalities
        outputs = resolve_outputs(pkgutil.resolve_name(model.loss.class_path), model.outputs)
        for name, count in {"in_channels": len(modalities), "out_channels": task.count_channels(outputs)}.items():
            if name in model.network.get("init_args", ()):  # A network without these arguments is left alone.
                model.network.init_args[name] = count

    def _dump_settings(self, config: Namespace) -> dict[str, Any]:
        settings = yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_link_targets=False))
        del settings["run_dir"], settings["ckpt_path"]
        # These belong to one job, not to the experiment.
        settings["data"]["stage_dir"] = settings["trainer"]["default_root_dir"] = None
        return settings

    def _replace_wandb_loggers(self, spec: Any) -> Any:
        """A stock WandbLogger keeps its arguments, and gains the run's id, the offline fallback and the results."""
        if isinstance(spec, list):
            return list(map(self._replace_wandb_loggers, spec))
        if not isinstance(spec, Namespace) or pkgutil.resolve_name(spec.class_path) is not WandbLogger:
            return spec
        arguments = spec.as_dict()
        options = WandbOptions(**self.settings["wandb"])
        return RunWandbLogger(options, **arguments.get("init_args", {}), **arguments.get("dict_kwargs", {}))

    def _choose_run_directory(self) -> Path:
        parent = Path(self.config.trainer.default_root_dir or "runs")
        name = self.run_name + ("" if self.config.data.fold is None else f"-fold{self.config.data.fold}")
        if "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ:  # One job runs many trials.
            return parent / f"{name}-trial-{os.environ['WANDB_RUN_ID']}"
        if cluster.is_in_slurm_job():  # The same name after a requeue, so the job resumes.
            path = parent / f"{name}-job{cluster.get_job_id()}"
            if get_process_rank() == 0 and RunDirectory(path).is_run and "SLURM_RESTART_COUNT" not in os.environ:
                raise BratsError(f"{path} holds an earlier run with this job's number. Choose a --run_dir.")
            return path
        # The process id separates runs that start in the same second.
        return parent / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid() % 1000:03}"


def _to_absolute(path: Path) -> Path:
    return expand_home(path).absolute()
