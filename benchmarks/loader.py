"""Time native-resolution crops with and without the sample cache, and report the cache's memory.

    python benchmarks/loader.py DATA [--copies 10] [--workers 2]

DATA is a binary dataset. `--copies` lists each image that many times, as separate samples.
"""

import argparse
import time

from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from fineseg.catalog import load_config
from fineseg.datasets import FolderDataset
from fineseg.datasets.sample_cache import DEFAULT_CACHE_MIB, cache_decoded_samples
from fineseg.utils.stack import import_stack

MIN_SAMPLES = 240


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    import_stack()
    pipeline = load_config("udun_plus-own-scale").train_dataloader.dataset.pipeline
    for cache_mib in (0, DEFAULT_CACHE_MIB):
        dataset = FolderDataset("train", data_root=args.data, pipeline=pipeline)
        dataset.get_subset_(list(range(len(dataset))) * args.copies)
        cache_decoded_samples(dataset, cache_mib * 2**20)
        loader = DataLoader(
            dataset,
            batch_size=4,
            shuffle=True,
            num_workers=args.workers,
            collate_fn=pseudo_collate,
            persistent_workers=args.workers > 0,
            multiprocessing_context="fork" if args.workers else None,
        )
        for _ in loader:  # the first epoch fills the cache
            pass
        start, sample_count = time.perf_counter(), 0
        while sample_count < MIN_SAMPLES:
            sample_count += sum(len(batch["inputs"]) for batch in loader)
        rate = sample_count / (time.perf_counter() - start)
        used_bytes = dataset.pipeline.transforms[0].cache.used_bytes[0] if cache_mib else 0
        print(f"{len(dataset)} images: {rate:.0f} crops/s, {used_bytes / 2**20:.0f} MiB cached")


if __name__ == "__main__":
    main()
