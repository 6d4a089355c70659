"""One set of weights in two forms: a bf16 Hugging Face folder, and GGUF files made from it."""

import json
import math
import shutil
from pathlib import Path

import gguf
import numpy as np
from families import Family, read_family
from numpy.typing import NDArray

Bf16 = NDArray[np.uint16]


def write_random_checkpoint(source: Path, folder: Path) -> None:
    """Seeded weights for the source's config, made in pieces so as not to raise peak memory."""
    family = read_family(source)
    shapes = family.tensor_shapes()
    entries, offset = {}, 0
    for name, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    shutil.copyfile(source / "config.json", folder / "config.json")
    rng = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            for left in range(math.prod(shape), 0, -(1 << 20)):
                values = (rng.random(min(left, 1 << 20), dtype=np.float32) - 0.5) / 12
                # Taps as small as the rest would leave a scan's state no part in the logits.
                values *= 12 if "conv1d.weight" in name else 1
                values += "norm" in name and not family.is_offset(name)
                file.write((values.view(np.uint32) >> 16).astype(np.uint16).tobytes())


def map_tensors(folder: Path) -> dict[str, Bf16]:
    tensors: dict[str, Bf16] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(header_bytes))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if entry["dtype"] != "BF16":
                raise SystemExit(f"{path}: {name} is {entry['dtype']}; the benchmark needs BF16")
            offset = 8 + header_bytes + entry["data_offsets"][0]
            tensors[name] = np.memmap(path, np.uint16, "r", offset, tuple(entry["shape"]))
    return tensors


def begin_gguf(family: Family, path: Path) -> gguf.GGUFWriter:
    """Leaves out the tokenizer."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(family.vocab_size)
    writer.add_block_count(family.n_layers)
    family.write_sizes(writer)
    return writer


def finish_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder: Path, path: Path, matrix_type: gguf.GGMLQuantizationType) -> None:
    family = read_family(folder)
    writer = begin_gguf(family, path)
    names = gguf.get_tensor_name_map(family.architecture, family.n_layers)
    tensors = map_tensors(folder)
    for name, shape in family.tensor_shapes().items():
        widened = (np.asarray(tensors[name], np.uint32) << 16).view(np.float32)
        known_name, values = family.for_gguf(name, widened + family.is_offset(name))
        held = matrix_type if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = names.get_name(known_name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(gguf_name), gguf.quantize(values, held), raw_dtype=held)
    finish_gguf(writer)
