"""Text columns, and sparse matrices, which share their linear scores."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from transformers import AutoModel, BertConfig, BertModel, BertTokenizerFast

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, MarkovBlanketSelector, load
from cmbrl.inputs.text.encoder import SentenceEncoder
from cmbrl.utils.runtime import CPU
from tests.support import QUICK, predicted

WORDS = ["calm", "cough", "fever", *(f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")]
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "notes": [" ".join([WORDS[n % 2], *RNG.choice(WORDS[3:], 2 + n % 7)]) for n in range(300)],
        "age": RNG.normal(size=300),
    }
)
COUGHS, SITE = np.arange(300) % 2, np.arange(300) % 3
TEXT = QUICK | {"data.text": ["notes"]}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny BERT with random weights, so that nothing is downloaded."""
    folder, tokens = (
        tmp_path_factory.mktemp("bert"),
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS],
    )
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(tokens))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    return folder


def test_text_and_a_number_predict_together_and_the_model_needs_no_folder(encoder, tmp_path):
    y, copy = 3 * COUGHS + TABLE["age"], shutil.copytree(encoder, tmp_path / "encoder")
    model = CMBRLRegressor(learner="linear", backbone=copy, params=TEXT, random_state=0)
    model.fit(TABLE, y, SITE).save(tmp_path / "model")
    assert model.validation_["r2"] > 0.85  # The number alone gives 0.3, and the text 0.7.
    assert {"age", "notes: words"} <= set(model.get_feature_names_out())
    shutil.rmtree(copy)
    new = pd.DataFrame({"notes": ['calm, "and"\nwell', None, "cough " * 999], "age": 0.0})
    new.to_csv(tmp_path / "new.csv", index=False)
    found = predicted(tmp_path / "model", tmp_path / "new.csv")["prediction"]
    np.testing.assert_allclose(found, model.predict(new), atol=1e-5)
    assert found[0] < found[1] < found[2]


@pytest.mark.parametrize("backbone", ["none", "folder", "module"])
def test_a_list_of_texts_is_enough(backbone, encoder, tmp_path):
    given = {"none": "none", "folder": str(encoder), "module": AutoModel.from_pretrained(encoder)}
    model = CMBRLClassifier(backbone=given[backbone], params=TEXT, random_state=0)
    model.fit(list(TABLE["notes"]), COUGHS, SITE).save(tmp_path)
    assert load(tmp_path).predict(["Cough wordb", "calm wordb"]).tolist() == [1, 0]
    assert ("notes: meaning" in model.latent_names_) == (backbone != "none")
    assert backbone != "none" or not any(
        b"cough" in file.read_bytes() for file in tmp_path.iterdir()
    )


def test_words_that_were_learnt_by_heart_do_not_reach_the_blanket():
    y = np.random.default_rng(1).integers(2, size=300)
    params = TEXT | {"blanket.lenient": False}
    model = CMBRLClassifier(backbone="none", params=params, random_state=0).fit(TABLE, y, SITE)
    assert "notes: words" not in model.get_feature_names_out()


def test_a_vector_is_the_mean_of_its_tokens_whatever_its_batch_and_is_cached(encoder):
    texts, first = list(TABLE["notes"][:20]), SentenceEncoder.named(str(encoder))
    vectors = first.embed(texts, CPU)
    alone = (
        first.network(**first.tokenizer(texts[0], return_tensors="pt")).last_hidden_state[0].mean(0)
    )
    torch.testing.assert_close(vectors[0], alone / alone.norm(), atol=1e-5, rtol=0)
    second = SentenceEncoder.named(str(encoder))
    second.network.register_forward_pre_hook(lambda *_: pytest.fail("not cached"))
    assert second.embed(texts, CPU).equal(vectors)


def test_a_folder_with_pickled_weights_is_refused(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(AutoModel.from_pretrained(encoder).state_dict(), tmp_path / "old/pytorch_model.bin")
    with pytest.raises(InputError, match=r"Cannot use .*old as a backbone.*safetensors"):
        SentenceEncoder.named(str(tmp_path / "old"))


@pytest.mark.slow
def test_the_default_encoder_knows_words_that_training_never_had():
    """This downloads the weights."""
    pets, cars = ["dog", "cat", "horse", "rabbit", "cow"], ["car", "truck", "bus", "van", "train"]
    texts = [f"I saw a {name} on day {day}" for day in range(12) for name in pets + cars]
    model = CMBRLClassifier("linear", params={"data.text": "t"}, random_state=0)
    model.fit(texts, (["animal"] * 5 + ["vehicle"] * 5) * 12)
    assert model.predict(["I saw a puppy", "I saw a taxi"]).tolist() == ["animal", "vehicle"]


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_a_narrow_sparse_matrix_is_read_as_the_dense_one(kind):
    x = np.random.default_rng(0).normal(size=(200, 4)).clip(0)
    dense, packed = (
        CMBRLClassifier(params=QUICK, random_state=0).fit(given, x[:, 0] > 0)
        for given in (x, kind(x))
    )
    np.testing.assert_array_equal(packed.predict_proba(kind(x)), dense.predict_proba(x))
    selector = MarkovBlanketSelector(params=QUICK, random_state=0)
    assert selector.fit(kind(x), x[:, 0] > 0).blanket_.tolist() == [0]


def test_a_sparse_matrix_that_could_never_be_dense_is_learnt(tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(2_000)
    y = rows % 2
    columns = np.stack([rng.integers(20, size=2_000) + 20 * y, rng.integers(40, 10**7, 2_000)], 1)
    x = sparse.csr_array((np.ones(4_000), (rows.repeat(2), columns.ravel())), (2_000, 10**7))
    CMBRLClassifier(params=QUICK, random_state=0).fit(x[:1_500], y[:1_500]).save(tmp_path)
    assert load(tmp_path).score(x[1_500:], y[1_500:]) == 1
    with pytest.raises(InputError, match="at most 2,048 columns"):
        MarkovBlanketSelector().fit(x, y)
