"""Peak memory of shuffled epochs, beyond the imports and vocabularies. Each case has its own process. Linux only."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.ads import FEATURES
from benchmarks.loader import BATCH, THREADS, petastorm
from benchmarks.memory import peak_mib
from benchmarks.prepared import prepared_ads
from sparkfeat.torch import Loader


def measure(rows: int, raw: bool, epochs: int, peer: bool) -> list[int]:
    """The peak so far in MiB, after each epoch."""
    ads = prepared_ads(rows)
    ads.fitted.encode({feature.name: [0] for feature in FEATURES})  # It builds the look-up tables.
    folder = ads.raw if raw else ads.encoded
    loader = Loader(folder, ads.fitted, batch_size=BATCH, shuffle=True, threads=THREADS)
    Path("/proc/self/clear_refs").write_text("5")  # It sets the peak back to the present size.
    before, peaks = peak_mib(), []
    for _ in range(epochs):
        for _ in petastorm(folder, None, 100_000) if peer else loader:
            pass
        peaks.append(peak_mib() - before)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    rows, epochs = options.rows, options.epochs
    prepared_ads(10 * rows, prepared_ads(rows).fitted)
    cases = {
        "Loader, encoded": (rows, False, epochs, False),
        "Loader, encoded, ten times the rows": (10 * rows, False, 1, False),
        "Loader, raw strings": (rows, True, epochs, False),
        "Loader, raw strings, ten times the rows": (10 * rows, True, 1, False),
        "Petastorm, encoded": (rows, False, 1, True),
    }
    for name, case in cases.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peaks = process.submit(measure, *case).result()
        later = f", {peaks[-1]:,} MiB after {len(peaks)}" if len(peaks) > 1 else ""
        print(f"{name:42} {peaks[0]:5,} MiB after one epoch{later}", flush=True)


if __name__ == "__main__":
    main()
