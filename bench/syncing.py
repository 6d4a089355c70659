"""Measures what syncing costs a job: the share of its time that it spends in fsync and fdatasync.

    python bench/syncing.py --model M --input REQUESTS --output FILE [generate's other flags]

It runs `isobatch generate --overwrite` under strace, which stops the job only for those two calls.
Put FILE on the disk that you want to measure.
"""

import argparse
import re
import subprocess
import tempfile
import time

import checkout  # noqa: F401

from isobatch._library import native_folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--output", required=True)
    own, others = parser.parse_known_args()
    job = [str(native_folder() / "isobatch"), "generate", "--overwrite", "--quiet"]
    job += ["--output", own.output, *others]
    with tempfile.NamedTemporaryFile("r") as log:
        tracer = ["strace", "-f", "--seccomp-bpf", "-T", "-e", "fsync,fdatasync", "-o", log.name]
        start = time.monotonic()
        subprocess.run([*tracer, *job], check=True)
        seconds = time.monotonic() - start
        syncs = [float(each) for each in re.findall(r"<([\d.]+)>$", log.read(), re.M)]
    share = sum(syncs) / seconds
    print(f"{len(syncs)} syncs took {sum(syncs):.3f} s of {seconds:.1f} s: {share:.2%}")


if __name__ == "__main__":
    main()
