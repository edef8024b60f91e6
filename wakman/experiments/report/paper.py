"""The hit rates that the WAKMan paper's authors publish, in percent.

The source is the README of github.com/CapitalOne-Research/workload-aware-kv-cache-manager.
"""

from typing import NamedTuple


class PaperRow(NamedTuple):
    lru: float
    s3fifo_drain: float
    wakman: float


PAPER_HIT_RATES = {
    "100-0-0": PaperRow(37.8, 49.5, 46.5),
    "70-0-30": PaperRow(55.3, 60.0, 57.4),
    "50-0-50": PaperRow(61.3, 59.5, 61.3),
    "30-0-70": PaperRow(64.4, 56.1, 64.3),
    "0-0-100": PaperRow(69.3, 57.6, 69.2),
    "70-10-20": PaperRow(49.8, 55.6, 54.0),
    "20-10-70": PaperRow(62.4, 53.4, 62.3),
    "70-20-10": PaperRow(43.5, 51.7, 49.4),
    "10-20-70": PaperRow(60.4, 52.1, 60.4),
    "70-30-0": PaperRow(31.5, 45.4, 42.4),
    "30-30-40": PaperRow(50.9, 50.4, 51.1),
    "30-40-30": PaperRow(42.8, 47.3, 42.8),
    "0-30-70": PaperRow(59.1, 51.0, 59.1),
    "50-50-0": PaperRow(23.4, 41.4, 38.6),
    "0-50-50": PaperRow(49.5, 46.8, 49.2),
    "30-70-0": PaperRow(14.2, 36.6, 34.1),
    "20-70-10": PaperRow(22.6, 38.3, 36.1),
    "10-70-20": PaperRow(27.4, 39.9, 37.9),
    "0-70-30": PaperRow(34.3, 40.9, 38.3),
    "0-100-0": PaperRow(8.4, 26.0, 15.0),
}
