"""Drawn data whose shortcut is known."""

import numpy as np
import pandas as pd
import torch
from PIL import Image

WORDS_ALONE = {"data.text": ["text"], "data.text_backbone": "none"}


def biographies(rows=2_000, seed=100, agreement=0.9):
    """Nurses are mostly "she". Half of the texts also have a word of the profession."""
    rng = np.random.default_rng(seed)
    is_nurse = rng.random(rows) < 0.5
    is_woman = is_nurse ^ (rng.random(rows) > agreement)
    tells = is_nurse ^ (rng.random(rows) < 0.2)
    work = np.where(tells, "ward", "scalpel")
    filler = rng.choice([f"w{number}" for number in range(60)], (rows, 6))
    parts = zip(np.where(is_woman, "She", "He"), work, filler, strict=True)
    return pd.DataFrame(
        {
            "text": [
                f"{who} {' '.join(more[:3])} {what} {' '.join(more[3:])}."
                for who, what, more in parts
            ],
            "job": np.where(is_nurse, "nurse", "surgeon"),
            "sex": np.where(is_woman, "F", "M"),
        }
    )


def worst_group(answers, table):
    return (table["job"] == answers).groupby([table["job"], table["sex"]]).mean().min()


def tinted(rows=600, seed=100, agreement=0.9):
    """Small images whose upper or lower half is the brighter. Red mostly goes with the upper."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    is_red = y ^ (rng.random(rows) > agreement)
    halves = np.where(np.arange(6)[:, None] < 3, 1, -1) * (2 * y - 1)[:, None, None]
    grey = 0.5 + 0.03 * halves + rng.normal(0, 0.15, (rows, 6, 6))
    tint = np.array([[0.6, 0.8, 1], [1, 0.8, 0.6]])[is_red]
    return (grey[:, None] * tint[..., None, None]).astype(np.float32), y, is_red


def as_files(images, folder):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.png" for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray((255 * image.clip(0, 1)).astype("uint8").transpose(1, 2, 0)).save(path)
    return list(map(str, paths))


def write_siglip(folder):
    """Both towers of a tiny SigLIP with random weights. It sees colours, but knows no phrase."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipModel

    letters = ["<pad>", *"abcdefghijklmnopqrstuvwxyz ."]
    tokenizer = Tokenizer(models.WordLevel({c: i for i, c in enumerate(letters)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    size["num_attention_heads"] = 2
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    text = size | ends | {"vocab_size": len(letters), "max_position_embeddings": 32}
    vision = size | {"image_size": 8, "patch_size": 4}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        SiglipModel(SiglipConfig(text_config=text, vision_config=vision)).save_pretrained(folder)
    return str(folder)
