"""The device under test."""

import os

DEVICE = os.environ.get("ISOBATCH_TEST_DEVICE", "cpu")
ON_GPU = DEVICE != "cpu"
