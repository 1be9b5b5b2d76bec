"""Finished runs without training, and a parser of the pages."""

import json
from html.parser import HTMLParser
from pathlib import Path

import yaml

from brats_lightning.metrics.score_file import write_scores
from brats_lightning.presets.tasks import GLIOMA
from brats_lightning.utils.tables import write_table

MARKUP = "<img src=x onerror=alert(1)> $x_{ | & 100%"


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.html = Path(path).read_text()
        self.elements, self.tables, self.text, self._is_in_cell = [], [], "", False
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.tables[-1][-1][-1] += data

    def get_attributes(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def get_rows(self, *columns):
        """The rows of every table that has these columns."""
        tables = (table for table in self.tables if set(columns) <= set(table[0]))
        return [dict(zip(header, row, strict=True)) for header, *rows in tables for row in rows]


def create_rows(dice, regions=("WT",), rules="2023 GLI", **columns):
    return [
        {"case": case, "region": region, "dice": float(value), "rules": rules, **columns}
        for case, value in dice.items()
        for region in regions
    ]


def write_score_file(path, dice, **options):
    write_scores(Path(path), create_rows(dice, **options))
    return Path(path)


def write_run(path, rows, seed=0, width=8, patients=None, **data):
    path = Path(path)
    write_scores(path / "scores" / "test.csv", rows)
    settings = {
        "seed_everything": seed,
        "data": {"root": "absent", "edition": None, "exclude": [], "cache_dir": None, "task": GLIOMA.to_dict(), **data},
        "model": {"network": {"class_path": "networks.UNet3D", "init_args": {"width": width}}, "cleanup": True},
    }
    (path / "config.yaml").write_text(yaml.safe_dump(settings))
    (path / "run.json").write_text(json.dumps({"format": 2, "id": "x", "finished": True, "hardware": "2 GPUs (H100)"}))
    (path / "metrics.csv").write_text("epoch,step,seconds\n0,1,100\n1,2,300\n")
    split = [{"case": case, "patient": patient, "subset": "test"} for case, patient in (patients or {}).items()]
    write_table(path / "split.csv", ["case", "patient", "subset"], split)
    return path
