"""`brats prepare` and `brats cache`."""

from pathlib import Path

from brats_lightning.datasets.cache import Cache
from brats_lightning.datasets.source import DataSource, select_labelled_cases
from brats_lightning.datasets.task_loading import load_task
from brats_lightning.datasets.volume import VolumeFormat
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_count, format_size


def prepare(
    *roots: Path,
    cache_dir: Path | None = None,
    edition: str | int | None = None,
    exclude: list[str] | str = "",
    task: str | None = None,
) -> None:
    """Check and cache every labelled case, so that training starts at once. It verifies what is already cached.

    Args:
        roots: Dataset directories or manifests.
        cache_dir: Where the cache goes. By default, in your cache directory.
        edition: The label scheme, where the files don't decide it.
        exclude: Cases to leave out.
        task: A preset's name or a YAML file, as you will give it to `fit`.
    """
    source, cache, own_task = DataSource(list(roots), edition, exclude), Cache(cache_dir), load_task(task)
    cases = source.find_cases(own_task)
    source.check_output_outside_dataset(cases, cache.directory, "--cache_dir")
    cases = select_labelled_cases(cases)
    entries = cache.fill(cases, VolumeFormat.for_cases(cases, own_task), verify=True)
    size = format_size(sum(entry.path.stat().st_size for entry in entries))
    logger.info(f"Ready: {format_count(len(entries), 'case')}, {size}, in {cache.directory}")


def manage_cache(*, cache_dir: Path | None = None, clear: bool = False) -> None:
    """Show where the cache is and how large.

    Args:
        cache_dir: The cache, if it isn't in your cache directory.
        clear: Delete its entries, and nothing else in the directory.
    """
    cache = Cache(cache_dir)
    files = cache.list_files()
    size = format_size(sum(path.stat().st_size for path in files))
    for path in files if clear else []:
        path.unlink(missing_ok=True)
    print(f"{cache.directory}: {'deleted ' if clear else ''}{format_count(len(files), 'case')}, {size}")
