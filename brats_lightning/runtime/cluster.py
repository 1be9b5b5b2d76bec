"""Devices and processes: what the machine, torchrun or a SLURM allocation offers."""

import os
import signal
import subprocess
from dataclasses import dataclass
from typing import Any

import torch

from brats_lightning.runtime.drivers import is_cuda_usable
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger


def is_in_slurm_job() -> bool:
    """Whether this is a batch job. An interactive shell on a node behaves like any other machine."""
    return "SLURM_JOB_ID" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")


def get_job_id() -> str:
    """As `squeue` shows it, and the same after a requeue."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


@dataclass
class DeviceConfig:
    """Where a command runs.

    Args:
        accelerator: `gpu`, `cpu`, or `auto` for a GPU where there is one.
        devices: How many devices on each node, or a list of GPUs. `auto` follows the machine or the allocation.
        num_nodes: How many nodes. It follows the allocation.
        precision: `bf16-mixed`, `16-mixed` or `32-true`. By default, it follows the hardware.
    """

    accelerator: str = "auto"
    devices: list[int] | int | str = "auto"
    num_nodes: int = 1
    precision: int | str | None = None

    def resolve(self) -> dict[str, Any]:
        """Lightning's arguments for it, or an error where they would make it hang or idle."""
        accelerator = self._resolve_accelerator()
        gpu_count = torch.cuda.device_count() if accelerator == "cuda" else 0
        devices, nodes = self._parse_devices(), self.num_nodes
        if launched := _get_launched_processes():
            per_node, nodes = launched
            requested_count = per_node if devices is None else len(devices) if isinstance(devices, list) else devices
            if requested_count != per_node or self.num_nodes not in (1, nodes):
                raise BratsError(
                    f"The job has {per_node} task(s) on each of {nodes} node(s), but --trainer.devices is "
                    f"{requested_count} and --trainer.num_nodes is {self.num_nodes}. Leave both out, "
                    "and give the job one task a GPU."
                )
            if gpu_count and devices is None and gpu_count != per_node and (gpu_count < per_node or is_in_slurm_job()):
                raise BratsError(
                    f"The job has {per_node} task(s) a node, but each sees {gpu_count} GPU(s). Ask for one task a GPU, "
                    "with --ntasks-per-node equal to --gpus-per-node, and don't bind GPUs to tasks."
                )
            devices = devices or per_node
        elif is_in_slurm_job() and int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1:
            raise BratsError("The job has several nodes, but `brats` was started on one. Start it with `srun`.")
        elif nodes > 1 and "NODE_RANK" not in os.environ:
            raise BratsError(f"--trainer.num_nodes {nodes} needs srun or torchrun to start the other nodes.")
        devices = devices or max(gpu_count, 1)
        if gpu_count and (max(devices) + 1 if isinstance(devices, list) else devices) > gpu_count:
            raise BratsError(f"--trainer.devices is {devices}, but torch sees {gpu_count} GPU(s).")
        if isinstance(devices, list) and not gpu_count:
            raise BratsError(f"--trainer.devices {devices} names GPUs, but this runs on the CPU.")
        return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes}

    def _parse_devices(self) -> list[int] | int | None:
        if isinstance(self.devices, list):
            return self.devices
        text = str(self.devices)
        numbers = [part.strip() for part in text.split(",") if part.strip()]
        if text in ("auto", "-1"):
            return None
        if not numbers or not all(part.isdigit() for part in numbers) or text == "0":
            raise BratsError(f"--trainer.devices must be auto, a count, or a list such as [0,1], not {text}.")
        return list(map(int, numbers)) if "," in text else int(text)

    def _resolve_accelerator(self) -> str:
        if self.accelerator not in ("auto", "cpu", "gpu", "cuda"):
            raise BratsError(f"--trainer.accelerator must be auto, gpu or cpu, not {self.accelerator}.")
        if self.accelerator == "cpu":
            return "cpu"
        if is_cuda_usable():
            return "cuda"
        allocated = any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))
        if allocated or self.accelerator != "auto":
            expectation = "The job has GPUs" if allocated else "A GPU was requested"
            raise BratsError(
                f"{expectation}, but torch {torch.__version__} sees none. "
                "Check the driver and that torch is a CUDA build, or pass --trainer.accelerator cpu."
            )
        return "cpu"


def _is_under_srun() -> bool:
    # The batch script itself has a task id too, but no step.
    return "SLURM_STEP_NUM_TASKS" in os.environ and (is_in_slurm_job() or int(os.environ["SLURM_STEP_NUM_TASKS"]) > 1)


def _get_launched_processes() -> tuple[int, int] | None:
    """Processes a node and nodes, if torchrun or srun has started them."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return per_node, int(os.environ["WORLD_SIZE"]) // per_node
    if not _is_under_srun():
        return None
    tasks, nodes = int(os.environ["SLURM_STEP_NUM_TASKS"]), int(os.environ["SLURM_STEP_NUM_NODES"])
    if "," in (distribution := os.environ["SLURM_STEP_TASKS_PER_NODE"]):
        raise BratsError(f"The job's tasks are spread unevenly over its nodes ({distribution}). Use --ntasks-per-node.")
    # Lightning reads the job's figures, where the step's are what counts.
    os.environ |= {"SLURM_NTASKS": str(tasks), "SLURM_NTASKS_PER_NODE": str(tasks // nodes), "SLURM_NNODES": str(nodes)}
    return tasks // nodes, nodes


def create_lightning_environment() -> Any:
    from lightning.fabric.plugins import environments

    if "TORCHELASTIC_RUN_ID" in os.environ:
        return environments.TorchElasticEnvironment()
    return (
        environments.SLURMEnvironment(auto_requeue=False) if _is_under_srun() else environments.LightningEnvironment()
    )


def requeue_job(signal_number: int) -> bool:
    """Put this job back in the queue if its time is up or it was pre-empted, but not if the user cancelled it."""
    if not is_in_slurm_job():
        return False
    try:
        if signal_number == signal.SIGTERM:
            query = ["squeue", "--noheader", "--Format=PreemptTime", "--jobs", get_job_id()]
            if not subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()[:1].isdigit():
                return False
        logger.info(f"Requeueing job {get_job_id()}.")
        subprocess.run(["scontrol", "requeue", get_job_id()], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.info(f"Job {get_job_id()} could not be requeued: {getattr(error, 'stderr', error)}")
        return False
    return True
