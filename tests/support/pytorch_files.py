"""Model folders whose weights torch.save wrote."""

import json
import shutil
import zipfile

import torch
from safetensors.torch import load_file

from support import tiny_models

WEIGHTS = "pytorch_model.bin"


def convert(source, folder, edit=None, **options):
    """Copies a safetensors model, saving its state dict, or what `edit` makes of it, instead."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    state = load_file(source / "model.safetensors")
    torch.save(edit(state) if edit else state, folder / WEIGHTS, **options)
    return folder


def shard(folder):
    """Splits pytorch_model.bin in two, with an index."""
    state = torch.load(folder / WEIGHTS)
    files = {name: f"pytorch_model-{1 + at % 2}-of-2.bin" for at, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / WEIGHTS).unlink()
    return folder


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)


def write_original_mamba2(folder, reference, n_tokens):
    """One fp16 model in two folders: as its authors publish it, and as transformers does."""
    sizes = dict(hidden_size=64, vocab_size=-(-n_tokens // 16) * 16)
    defaults = dict(num_heads=2, head_dim=64, state_size=128)
    tiny_models.write_model(reference, "mamba2", sizes, **defaults)
    model = tiny_models.load_reference(reference, torch.float16)
    model.save_pretrained(reference)
    state = model.state_dict()
    state["backbone.embedding.weight"] = state.pop("backbone.embeddings.weight")
    assert state["lm_head.weight"].data_ptr() == state["backbone.embedding.weight"].data_ptr()
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / WEIGHTS)
    config = {
        "d_model": 64,
        "d_intermediate": 0,
        "n_layer": 2,
        "vocab_size": n_tokens,
        "ssm_cfg": {"layer": "Mamba2"},
        "attn_layer_idx": [],
        "attn_cfg": {},
        "rms_norm": True,
        "residual_in_fp32": True,
        "fused_add_norm": True,
        "pad_vocab_size_multiple": 16,
        "tie_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
