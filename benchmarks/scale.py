"""How opening scales with rows and cores, and whether memory and file handles stay flat over epochs. Linux only.

    python -m benchmarks.scale ROWS.parquet MODEL [--text-rows 1000000]

The larger files repeat the given rows; the text files number them, so that no two prompts are alike.
Each figure comes from a process of its own, forked after the imports and the processor have loaded.
"Indexing" is an open that finds the file's copy but no lengths; it is the median of three.
"""

import argparse
import gc
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rldata import PromptDataset, make_dataloader
from rldata.families.table import load_processor


def private_mib(pid="self"):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def in_child(function):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def write_files(source, folder, text_rows):
    table = pq.read_table(source)
    pictures = [images is not None and len(images) > 0 for images in table["images"].to_pylist()]
    questions = [
        prompt[-1]["content"] for prompt, has in zip(table["prompt"].to_pylist(), pictures, strict=True) if not has
    ]
    image_rows = table.filter(pictures)
    image_rows = image_rows.take([row % len(image_rows) for row in range(1000)])
    for count in (3000, 30000):
        with pq.ParquetWriter(folder / f"image-{count}.parquet", table.schema, use_dictionary=False) as writer:
            for _ in range(count // 1000):
                writer.write_table(image_rows)
    for count in (text_rows // 10, text_rows):
        prompts = [[{"role": "user", "content": f"{n}. {questions[n % len(questions)]}"}] for n in range(count)]
        pq.write_table(pa.table({"prompt": prompts, "answer": range(count)}), folder / f"text-{count}.parquet")


def opening(path, processor, cache, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.sync()  # so that earlier writes do not drain during this open
    memory, start = private_mib(), time.perf_counter()
    dataset = PromptDataset(path, processor, {"cache_dir": cache})
    seconds = time.perf_counter() - start
    gc.collect()
    return seconds, private_mib() - memory, (dataset.index.entries.nbytes + dataset.rows.nbytes) / 2**20


def epochs(path, processor, cache):
    """Private memory of this process and its workers, and its open handles, in the middle of each epoch."""
    dataset = PromptDataset(path, processor, {"cache_dir": cache, "max_samples": 512})
    loader, figures = make_dataloader(dataset, batch_size=16, num_workers=2), []
    for _ in range(10):
        for number, _ in enumerate(loader):
            if number == len(loader) // 2:
                workers = sum(private_mib(child.pid) for child in multiprocessing.active_children())
                figures.append((round(private_mib()), round(workers), len(os.listdir("/proc/self/fd"))))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows")
    parser.add_argument("model")
    parser.add_argument("--text-rows", type=int, default=1_000_000)
    args = parser.parse_args()
    processor, _ = load_processor(args.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_child(lambda: write_files(args.rows, folder, args.text_rows))

        def measure(file, cores):
            return in_child(lambda: opening(folder / f"{file}.parquet", processor, folder / "cache", cores))

        def indexing(file, cores):
            for chunk in (folder / "cache").glob("index-*"):
                chunk.unlink()
            return measure(file, cores)[0]

        for small, large in (("image-3000", "image-30000"), (f"text-{args.text_rows // 10}", f"text-{args.text_rows}")):
            seconds = {}
            for file in (small, large):
                (seconds[file], memory, index), (again, memory_again, _) = measure(file, 2), measure(file, 2)
                print(
                    f"{file:>13}: first open {seconds[file]:6.1f} s, +{memory:.0f} MiB; "
                    f"second {again:.2f} s, +{memory_again:.0f} MiB; the index is {index:.1f} MiB",
                    flush=True,
                )
            print(f"{'':>13}  ten times the rows take {seconds[large] / seconds[small]:.1f}x as long")
            file = large if small.startswith("image") else small
            turns = [(indexing(file, 1), indexing(file, 2)) for _ in range(3)]
            one, two = map(statistics.median, zip(*turns, strict=True))
            print(f"{file:>13}: indexing {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f}x", flush=True)
        figures = in_child(lambda: epochs(args.rows, processor, folder / "cache"))
        for label, column in zip(("main MiB", "workers MiB", "handles"), zip(*figures, strict=True), strict=True):
            print(f"{label:>13}: by epoch", *column)


if __name__ == "__main__":
    main()
