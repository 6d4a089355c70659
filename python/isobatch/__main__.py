"""The isobatch command, which this process turns into."""

import os
import signal
import sys

from isobatch._library import native_folder


def main() -> None:
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(native_folder() / "isobatch", ["isobatch", *sys.argv[1:]])


if __name__ == "__main__":
    main()
