"""The parameters with their defaults, bounds and one line of help. `params.yaml` mirrors them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cmbrl.utils.plugins import ImportPath

Auto = Literal["auto"]
ObjectiveName = Literal[
    "erm",
    "irm",
    "vrex",
    "minmax",
    "groupdro",
    "coral",
    "mmd",
    "dann",
    "cdann",
    "mixup",
    "mldg",
    "rsc",
    "sagnet",
    "f-irm",
    "v-irm",
    "causalrep",
    "ctrans",
    "mtl",
    "arm",
]
Method = Literal["cmbrl", "cmbrl-paper", ObjectiveName, "icarl", "boosting", "linear"]
LearnerName = Literal["blend", "network", "boosting", "linear"]
Options = tuple[tuple[str, Any], ...]
"""Names and values, which users write as a mapping."""
SIGLIP = "google/siglip-base-patch16-224"
BENCHMARKS = ("cmnist", "scm", "celeba", "pacs", "vlcs")
PATH_KEYS = (
    "data.source",
    "data.folder",
    "data.text_backbone",
    "images.backbone",
    "images.phrase_model",
)
"""The parameters that may name a file or folder."""
PriorName = Literal["standard", "factorized", "nonfactorized", "shared"]


def _param(default: Any, text: str, **bounds: float) -> Any:
    """Bounds are any of `above`, `at_least`, `below` and `at_most`."""
    return field(default=default, metadata={"help": text, "bounds": bounds})


@dataclass(frozen=True)
class DataParams:
    """What to learn from"""

    source: str = _param("cmnist", "a table, image folder, .npz, benchmark or module:loader")
    folder: str | None = _param(None, "a benchmark's or loader's files; null downloads the former")
    setting: str | None = _param(None, "a benchmark's variant; see docs/datasets.md")
    target: str | None = _param(None, "a table's column to predict")
    positive: str | None = _param(None, "of two classes, the one that sensitivity is about")
    domain: str | None = _param(None, "a table's column that names each row's domain")
    group: str | None = _param(None, "a table's column whose rows stay together, such as a patient")
    weight: str | None = _param(None, "a table's column with each row's weight")
    time_ordered: bool = _param(False, "the domains are periods, in the order of their names")
    period: Auto | Literal["none", "day", "week", "month", "quarter", "year"] = _param(
        "auto", "what a domain column of dates is cut into"
    )
    nuisance: tuple[str, ...] = _param(
        (), "what the model must not lean on: a column, a concept, a latent, or a CSV of images"
    )
    class_names: Options = _param((), "what the photographs of each class show, in words")
    drop: tuple[str, ...] = _param((), "a table's columns to leave out")
    categorical: tuple[str, ...] = _param((), "a table's columns whose numbers are mere codes")
    text: tuple[str, ...] = _param((), "a table's columns of free text")
    text_backbone: str = _param(
        "sentence-transformers/all-MiniLM-L6-v2", "a sentence encoder, or none for words alone"
    )
    keep: tuple[str, ...] = _param((), "columns that stay in the model, whatever the tests say")
    image_column: str | None = _param(None, "a table's column of image paths")
    test_domain: str | tuple[str, ...] | None = _param(
        None, "the unseen domain, or several; null: a benchmark's own, or none"
    )
    task: Auto | Literal["classification", "regression"] = _param("auto", "auto reads the labels")
    rows: int | Auto = _param(
        "auto", "training rows that a benchmark draws", at_least=100, at_most=10**6
    )
    validation: float = _param(
        0.2, "share of the training rows held out, up to 5,000 rows", at_least=0, at_most=0.5
    )

    @property
    def test_domains(self) -> tuple[str, ...]:
        return (self.test_domain,) if isinstance(self.test_domain, str) else self.test_domain or ()


@dataclass(frozen=True)
class ImageParams:
    """How image files become features"""

    backbone: str = _param(SIGLIP, "a timm or transformers model, or none for pixels")
    phrase_model: str = _param("auto", "the SigLIP model that scores phrases, or none")
    side: int | Auto = _param(
        "auto", "pixels; auto is the backbone's own, or up to 32", at_least=2, at_most=1024
    )
    finetune_steps: int = _param(0, "0 keeps the backbone frozen; DomainBed takes 5000", at_least=0)
    finetune_batch_size: int = _param(32, "images per domain and step", at_least=2, at_most=1024)
    finetune_learning_rate: float = _param(0.00005, "Adam's rate for the backbone", above=0)
    finetune_swad: bool = _param(False, "average the weights over the valley of held-out loss")


@dataclass(frozen=True)
class LatentParams:
    """Phase I: the identifiable VAE"""

    encoder: Auto | Literal["x", "xyu", "edges", "identity"] = _param(
        "auto", "q(z|x), q(z|x,y,u), an image's edges, or the columns themselves"
    )
    prior: PriorName | ImportPath = _param("nonfactorized", "the family of p(z|y,u)")
    identify: Auto | bool = _param("auto", "turn the latents until p(z|y,u) is most likely")
    size: int | Auto = _param("auto", "latents, before inactive ones go", at_least=1, at_most=1024)
    noise: float | Auto = _param("auto", "the decoder's sigma, for inputs of variance 1", above=0)
    annealing: float = _param(1.0, "sigma starts this many times as large", at_least=1)
    smooth: bool = _param(False, "SiLU and antithetic noise, to identify a few latents")
    hidden: int = _param(256, "width of the encoder and decoder", at_least=1, at_most=8192)
    steps: int | Auto = _param("auto", "optimiser steps", at_least=1)
    batch_size: int = _param(128, "rows per step", at_least=1, at_most=65_536)
    learning_rate: float = _param(0.003, "peak rate of the encoder and decoder", above=0)
    prior_learning_rate: float | Auto = _param("auto", "peak rate of the prior", above=0)


@dataclass(frozen=True)
class BlanketParams:
    """Phase II: the Markov blanket"""

    test: Auto | Literal["heldout", "entropy", "none"] | ImportPath = _param(
        "auto", "entropy is Eq. 3 to 5; none keeps every latent"
    )
    search: Auto | Literal["algorithm1", "iamb", "pc"] = _param(
        "auto", "Algorithm 1, IAMB, or the label's parents by the PC algorithm"
    )
    level: float = _param(0.05, "heldout: the false discovery rate", above=0, below=1)
    min_effect: float = _param(
        0.003,
        "heldout: a learnt latent needs this share of the information on y",
        at_least=0,
        below=1,
    )
    lenient: bool = _param(True, "held-out loss may widen the blanket, except in cmbrl-paper")
    threshold: float = _param(0.003, "entropy: the paper's alpha, in nats", above=0)
    max_rounds: int = _param(5, "backward and forward rounds of Algorithm 1", at_least=1)
    max_rows: int = _param(20_000, "rows that the tests use", at_least=10)
    max_steps: int = _param(500, "steps of the predictor behind the tests", at_least=1)


@dataclass(frozen=True)
class PredictorParams:
    """Phase III: the predictor"""

    learner: Auto | LearnerName | ImportPath = _param(
        "auto", "blend, network, boosting, linear, or package.module:Name"
    )
    options: Options = _param((), "the learner's own settings, such as {max_depth: 4}")
    objective: Auto | ObjectiveName | ImportPath = _param(
        "auto", "the network's loss: erm, or a baseline's; see docs/baselines.md"
    )
    weight: float | Auto = _param("auto", "that baseline's main hyperparameter", at_least=0)
    warm_up: int | Auto = _param("auto", "that baseline's warm-up, if it has one", at_least=0)
    correction: Auto | bool = _param("auto", "search for shortcuts, and remove them")
    check_level: float = _param(0.001, "level of the invariance check", above=0, below=1)
    column_level: float = _param(
        0.01, "the level for a column that is already suspect", above=0, below=1
    )
    jitter: float | Auto = _param(
        "auto", "noise on the latents in training; auto: 0.4 for pixels", at_least=0
    )
    blend: float | Auto = _param(
        "auto", "another row's mean share in a row; auto: 0.1 for features", at_least=0, at_most=0.5
    )
    hidden: int = _param(128, "width of the two hidden layers", at_least=1, at_most=8192)
    folds: int = _param(4, "cross-fitted predictors that are averaged", at_least=2, at_most=20)
    refit: bool = _param(True, "fit the final model on all labelled rows, the validation rows too")
    max_steps: int = _param(5_000, "held-out loss stops training sooner", at_least=1)
    batch_size: int = _param(128, "rows per step", at_least=1, at_most=65_536)
    learning_rate: float = _param(0.003, "AdamW's rate", above=0)
    weight_decay: float = _param(0.1, "AdamW's decay", at_least=0)


@dataclass(frozen=True)
class InferenceParams:
    """The latents of a new input"""

    mode: Auto | Literal["encoder", "optimize"] = _param("auto", "one encoder pass, or Eq. 7")
    steps: int = _param(100, "Eq. 7: optimiser steps", at_least=1)
    learning_rate: float = _param(0.1, "Eq. 7: Adam's first rate", above=0)
    blanket_penalty: float = _param(0.5, "Eq. 7: lambda 1", at_least=0)
    spurious_penalty: float = _param(0.5, "Eq. 7: lambda 2", at_least=0)


@dataclass(frozen=True)
class EvaluationParams:
    """What is measured beside the model; it changes no weight"""

    references: bool = _param(True, "compare with a constant, a linear model and boosting")
    by: tuple[str, ...] = _param((), "a table's columns whose subgroups are scored too")
    phrases: tuple[str, ...] = _param((), "your own phrases, to see if the model relies on them")
    threshold: float | None = _param(
        None, "predict the positive class from this probability", above=0, below=1
    )
    sensitivity: float | None = _param(None, "or set the threshold for this", above=0, below=1)
    specificity: float | None = _param(None, "or for this", above=0, below=1)
    adapt: bool = _param(False, "also score after adapting to the unseen domain's inputs")
    adapt_labels: int = _param(0, "that adaptation also sees this many of its labels", at_least=0)
    share_examples: bool = _param(False, "MLflow also gets training texts, images and notes")

    @property
    def adapts(self) -> bool:
        return self.adapt or self.adapt_labels > 0


@dataclass(frozen=True)
class Params:
    method: Method | ImportPath = _param("cmbrl", "sets each switch below that is left at auto")
    seed: int = _param(0, "seeds the data and every phase", at_least=0)
    device: Auto | Literal["cpu", "cuda"] = _param("auto", "auto takes CUDA when there is one")
    workers: int = _param(
        2, "per-latent tests at a time; changes no result", at_least=1, at_most=256
    )
    data: DataParams = field(default_factory=DataParams)
    images: ImageParams = field(default_factory=ImageParams)
    latent: LatentParams = field(default_factory=LatentParams)
    blanket: BlanketParams = field(default_factory=BlanketParams)
    predictor: PredictorParams = field(default_factory=PredictorParams)
    inference: InferenceParams = field(default_factory=InferenceParams)
    evaluation: EvaluationParams = field(default_factory=EvaluationParams)
