"""Text columns, and sparse matrices, which share their linear scores."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy import sparse
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, BertConfig, BertModel, BertTokenizerFast, T5Config, T5Model

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, MarkovBlanketSelector, load
from cmbrl.inputs.arrays import SparseReader
from cmbrl.inputs.reader import Setup
from cmbrl.inputs.text.reader import SentenceEncoder, TextColumns, word_counts
from cmbrl.inputs.wide import fit_topics
from cmbrl.params.methods import apply_method
from cmbrl.predictor.scores import LabelScorer
from cmbrl.utils.runtime import CPU
from tests.support import QUICK, predicted, quick, rows_of, run_stages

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
    model = CMBRLClassifier(learner="linear", backbone=given[backbone], params=TEXT, random_state=0)
    model.fit(list(TABLE["notes"]), COUGHS, SITE).save(tmp_path)
    assert load(tmp_path).predict(["Cough wordb", "calm wordb"]).tolist() == [1, 0]
    assert ("notes: meaning" in model.latent_names_) == (backbone != "none")
    assert not any(b"cough" in file.read_bytes() for file in tmp_path.glob("text.*"))


def test_words_that_were_learnt_by_heart_do_not_reach_the_blanket():
    y = np.random.default_rng(1).integers(2, size=300)
    params = TEXT | {"blanket.lenient": False}
    model = CMBRLClassifier(backbone="none", params=params, random_state=0).fit(TABLE, y, SITE)
    assert "notes: words" not in model.get_feature_names_out()


def with_files(folder, target, files):
    """Copy an encoder, and write these settings into the copy."""
    shutil.copytree(folder, target)
    for name, content in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_text(json.dumps(content))
    return target


def vectors_of(folder, texts=("cough", "COUGH fever wordb", "calm " * 99)):
    return SentenceEncoder.of(str(folder)).embed(texts, CPU)


@pytest.fixture(scope="module")
def layered(encoder, tmp_path_factory):
    """An encoder with every kind of setting, as sentence-transformers saves it."""
    tokens = modules.Transformer(
        str(encoder), max_seq_length=12, processor_kwargs={"do_lower_case": False}
    )
    parts = [tokens, modules.Pooling(16, ("max", "cls"), False), modules.Dense(32, 8)]
    settings = {"prompts": {"q": "fever "}, "default_prompt_name": "q", "truncate_dim": 6}
    folder = tmp_path_factory.mktemp("layered")
    SentenceTransformer(modules=parts, **settings).save(str(folder), create_model_card=False)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    return folder


@pytest.mark.parametrize("given", ["folder", "module"])
def test_an_encoder_gives_what_its_own_library_does_and_stores_no_path(given, layered, tmp_path):
    texts, own = ["cough", "COUGH", " calm wordb", "calm " * 99], SentenceTransformer(str(layered))
    wanted = own.encode(texts, normalize_embeddings=True, convert_to_tensor=True)
    found = SentenceEncoder.of(own) if given == "module" else SentenceEncoder.of(str(layered))
    found.save(tmp_path)
    for encoder in (found, SentenceEncoder.load(tmp_path, ())):
        torch.testing.assert_close(encoder.embed(texts, CPU), wanted)
    torch.testing.assert_close(wanted[0], wanted[1])
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert layered.parent.name.encode() not in stored


def test_t5_is_read_by_its_encoder(encoder, tmp_path):
    config = T5Config(vocab_size=40, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    network, tokenizer = T5Model(config).eval(), BertTokenizerFast.from_pretrained(encoder)
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    wanted = network.encoder(torch.tensor([tokenizer.encode("cough")])).last_hidden_state.mean(1)
    torch.testing.assert_close(vectors_of(tmp_path)[:1], wanted / wanted.norm())
    SentenceEncoder.of(str(tmp_path)).save(tmp_path / "stored")
    found = SentenceEncoder.load(tmp_path / "stored", ()).embed(["cough"], CPU)
    torch.testing.assert_close(found, wanted / wanted.norm())


@pytest.mark.parametrize("given", ["sentence-transformers", "transformers"])
def test_an_encoder_with_shared_layers_is_stored(given, encoder, tmp_path):
    own = SentenceTransformer(str(encoder))
    attention = own[0].model.encoder.layer[0].attention.self
    attention.key, attention.value.weight = attention.query, attention.query.weight
    wanted = own.encode(["cough fever"], normalize_embeddings=True, convert_to_tensor=True)
    SentenceEncoder.of(own[0].model if given == "transformers" else own).save(tmp_path)
    found = SentenceEncoder.load(tmp_path, ()).embed(["cough fever"], CPU)
    torch.testing.assert_close(found, wanted)


def test_vectors_are_cached_until_a_setting_changes(encoder, tmp_path):
    texts, again = list(TABLE["notes"][:20]), SentenceEncoder.of(str(encoder))
    vectors = vectors_of(encoder, texts)
    again.network[0].register_forward_pre_hook(lambda *_: pytest.fail("not cached"))
    assert again.embed(texts, CPU).equal(vectors)
    changes = {
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "config_sentence_transformers.json": {
            "prompts": {"q": "calm "},
            "default_prompt_name": "q",
        },
        "sentence_bert_config.json": {"max_seq_length": 3},
    }
    for number, (name, content) in enumerate(changes.items()):
        changed = with_files(encoder, tmp_path / str(number), {name: content})
        assert not vectors_of(changed, texts).allclose(vectors)


def test_an_encoder_of_format_2_keeps_its_pooling_and_length(encoder, tmp_path):
    spec = {"format_version": 2, "has_tensors": False, "name": "a", "pooling": "cls", "tokens": 5}
    shutil.copytree(encoder, tmp_path / "encoder")
    (tmp_path / "encoder.json").write_text(json.dumps(spec))
    inputs = BertTokenizerFast.from_pretrained(encoder)("calm cough fever", return_tensors="pt")
    wanted = AutoModel.from_pretrained(encoder)(**inputs).last_hidden_state[:, 0]
    found = SentenceEncoder.load(tmp_path, ()).embed(["calm cough fever worda wordb"], CPU)
    torch.testing.assert_close(found, wanted / wanted.norm())


@pytest.mark.parametrize("part", ["", "2_Dense"])
def test_pickled_weights_are_refused(part, layered, tmp_path):
    weights = shutil.copytree(layered, tmp_path / "old") / part / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    with pytest.raises(InputError, match=r"Cannot use old as a backbone.*pickle.*safetensors"):
        vectors_of(tmp_path / "old")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "own.Pooling", "path": ""}], "could run code"),
        ("modules.json", [{"type": "sentence_transformers.Dense", "path": ".."}], "outside"),
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "not one of torch.nn"),
        ("sentence_bert_config.json", {"model_args": {"variant": "b"}}, "sets variant"),
        ("model.safetensors.index.json", {"weight_map": {"a": "a.bin"}}, "a.bin is a pickle"),
    ],
)
def test_so_are_settings_that_name_code_or_other_files(name, content, message, layered, tmp_path):
    with pytest.raises(InputError, match=message):
        vectors_of(with_files(layered, tmp_path / "copy", {name: content}))


def test_weights_that_are_missing_are_not_made_up(encoder, tmp_path):
    config = json.loads((encoder / "config.json").read_text()) | {"num_hidden_layers": 2}
    with pytest.raises(InputError, match=r"lacks the weights encoder\.layer\.1"):
        vectors_of(with_files(encoder, tmp_path / "copy", {"config.json": config}))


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
        CMBRLClassifier("linear", random_state=0).fit(given, x[:, 0] > 0) for given in (x, kind(x))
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


def fitted_text(texts, y, domain=None, group=None):
    labels = rows_of(np.empty((len(y), 0)), y, domain)
    labels = labels if group is None else replace(labels, group=torch.as_tensor(group))
    columns, reading = TextColumns.fit(
        {"notes": texts}, labels, Setup(quick({"data.text_backbone": "none"}))
    )
    return columns.vocabularies["notes"], LabelScorer(reading.wide, labels.origin, labels, 0).rows


@pytest.mark.parametrize("groups_named", [True, False])
def test_a_word_of_fewer_than_five_people_is_not_stored(groups_named):
    """Each patient has six notes, which are copies unless groups say whose they are."""
    patient = np.arange(600) // 6
    texts = [
        f"surname{p} has {'four' * (p < 4)} {'five' * (p < 5)} visit{n % 6 * groups_named}"
        for n, p in enumerate(patient.tolist())
    ]
    features, _ = fitted_text(texts, patient % 2, group=patient if groups_named else None)
    words = ["has", "five", "four", *(f"surname{p}" for p in range(100))]
    hashes = word_counts(words, punctuation=False).indices
    assert np.isin(hashes, features.buckets).tolist() == [1, 1] + [0] * 101


def test_a_stock_answer_is_learnt_and_a_few_texts_are_refused():
    texts, y = ["dry cough", "well"] * 30, np.array([1, 0] * 30)
    assert np.corrcoef(fitted_text(texts, y)[1].x[:, 0], y)[0, 1] > 0.99
    with pytest.raises(InputError, match="No word of the text column 'notes' is used by 5"):
        fitted_text(texts[:20], y[:20])


def test_the_topics_do_not_span_the_rows_of_a_few_people():
    vectors = np.random.default_rng(0).normal(size=(12, 64))
    labels = rows_of(vectors, [0, 1] * 6)
    directions = fit_topics("topic", 0, vectors, labels, np.arange(12), 0).weights
    assert directions.shape == (64, 2)
    assert (
        np.linalg.norm(vectors @ directions, axis=1) < 0.9 * np.linalg.norm(vectors, axis=1)
    ).all()


def test_a_sparse_matrix_leaves_no_column_or_value_of_one_person():
    person, values = np.arange(300) // 6, np.random.default_rng(0).uniform(1, 9, (300, 3))
    x = sparse.csr_array(np.hstack([values, np.eye(50)[person]]))
    labels = replace(rows_of(values, person % 2), group=torch.tensor(person))
    reader, _ = SparseReader.start(x, Setup(quick())).fit(x, labels, Setup(quick()))
    assert reader.columns.tolist() == [0, 1, 2]
    assert not np.isclose(values * reader.factor, 1, rtol=1e-6).any()


@pytest.mark.parametrize("backbone", ["none", pytest.param("folder", marks=pytest.mark.slow)])
def test_the_forecast_does_not_profit_from_a_left_out_domains_own_words(
    backbone, encoder, tmp_path
):
    """Each shop has words of its own, which are right 90% of the time. Shared ones give 65%."""
    rng, shop = np.random.default_rng(0), np.arange(1_200) % 4
    y = rng.integers(2, size=1_200)
    own, shared = (np.where(rng.random(1_200) < share, y, 1 - y) for share in (0.9, 0.65))
    words = np.array(WORDS)
    rows = zip(
        words[shared], words[2 + 2 * shop + own], *rng.choice(words[10:], (3, 1_200)), strict=True
    )
    table = pd.DataFrame({"notes": map(" ".join, rows), "shop": shop, "y": y})
    table.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": str(tmp_path / "t.csv"), "target": "y", "domain": "shop", "text": ["notes"]}
    data["text_backbone"] = "none" if backbone == "none" else str(encoder)
    run = run_stages(apply_method(quick({"data": data})), tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_bytes())
    assert metrics["validation"]["accuracy"] > 0.83
    assert metrics["next_domain"]["left_out"]
    assert metrics["next_domain"]["accuracy"] < 0.76
