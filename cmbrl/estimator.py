"""The classifier and the regressor, with scikit-learn's interface, and `load`."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from cmbrl.adaptation.threshold import Goal, check_share
from cmbrl.audit.findings import as_frame, audit
from cmbrl.audit.new_rows import NewRows
from cmbrl.concepts.reliance import as_reliance_table
from cmbrl.errors import InputError
from cmbrl.evaluation.labelled import ALL, Labelled, as_table
from cmbrl.evaluation.subgroups import rows_by_value
from cmbrl.evaluation.summary import SHORTCUT_FIELDS, invariance_summary, shortcuts_summary
from cmbrl.inputs.arguments import as_column, as_dataset, record_features, refuse_other_order
from cmbrl.inputs.dataset import Array, checked_weights, group_numbers
from cmbrl.inputs.nuisance import split_nuisance
from cmbrl.inputs.prepare import ONE_DOMAIN_WARNING
from cmbrl.io.cells import Names
from cmbrl.model.adapting import adapt, warnings_about
from cmbrl.model.conformal import LEVEL
from cmbrl.model.explanation import coefficients, contributions
from cmbrl.model.latents import decoded, latent_table, without_shortcuts
from cmbrl.model.prediction import caveat, scaled_inputs
from cmbrl.model.trained import Model
from cmbrl.params.configurable import Configurable
from cmbrl.params.methods import apply_method, chosen_values, with_backbone
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.predictor.tuning import choose_learner
from cmbrl.steps.job import Job
from cmbrl.utils.plugins import import_path_of
from cmbrl.utils.progress import show_progress
from cmbrl.utils.runtime import seed_from

_DOCUMENTATION = """

    It learns latents, finds the label's Markov blanket among them, and predicts from those. It
    then checks that the label follows the prediction alike in all training domains, and removes a
    shortcut if it finds one.

    Parameters
    ----------
    method : str, default="cmbrl"
        "cmbrl", "cmbrl-paper", a baseline such as "erm", "irm", "boosting" or "linear", or
        "package.module:Name" for a method of your own.
    learner : str or estimator, default="auto"
        What predicts from the latents: "blend", "network", "boosting", "linear", any scikit-learn
        estimator, or a subclass of `Objective`. "auto" is the method's own. For "cmbrl" that is
        the blend of trees, linear models and a network, weighted by leaving training domains out.
    backbone : str or torch.nn.Module, optional
        The pretrained network that reads images or text: a name on the Hugging Face hub, a
        folder, a module, or "none". The defaults are SigLIP and all-MiniLM-L6-v2.
    params : dict, optional
        Any other keys of params.yaml, such as {"data.text": ["notes"], "data.keep": ["age"]}.
    device : {"auto", "cpu", "cuda"}, default="auto"
        "auto" takes a GPU if there is one.
    random_state : int or RandomState, optional
        The same seed gives the same model. None draws a fresh one.
    verbose : bool, default=False
        Whether long steps show their progress.

    Attributes
    ----------
    blanket_ : ndarray of int
        The indices of the blanket's latents, with any more that the blend needed for accuracy.
    latent_names_ : list of str
        A name for every latent. A table's columns serve as latents, and keep their names.
    latents_ : pandas.DataFrame
        A row for each latent, the most important first: its `name`, its `importance` as a share of
        all, whether the tests put it `in_blanket` and their `p_value`, whether it is `used`,
        whether it was `removed`, and its `stability`.
    reliance_ : pandas.DataFrame
        What the predictions rely on, in words, with the largest share first. A row for each
        concept: its `name`, its `kind` ("column", "domain", "phrase", "property" or "word"), the
        `share` of the held-out prediction's variance that it adds, the class or direction that it
        speaks `towards`, and the text that removes it as a `nuisance`. What the shares leave of 1
        is unexplained.
    tests_ : pandas.DataFrame
        Every test of the search for the blanket.
    invariance_ : dict
        The check's `status` and `p_value`, the columns that were `left_out` as shortcuts, and the
        domains that were `untested`.
    shortcuts_ : pandas.DataFrame
        A row for each suspect: its `name`, its `kind` ("column", "direction", "marker" or
        "nuisance"), its `p_value`, whether it was `removed`, the `cost` of that as a share of the
        held-out error in the training domains, and the `evidence` in words.
    validation_ : dict
        Scores on held-out rows of the training domains.
    adaptation_ : pandas.DataFrame
        Empty unless `adapt` made this model. A row for each `step` that it considered: whether it
        was `taken`, its `gain` as a share of the error on left-out training domains, and the
        `reason`.
    threshold_ : float or None
        The probability from which the positive class is predicted. You may assign it, or
        have it set by `adapt` or by the params "evaluation.sensitivity" or
        "evaluation.specificity". None predicts the most likely class. The positive class is the
        one that "data.positive" names, the later of an ordered Categorical, or the "yes" of a
        pair such as no and yes, or 0 and 1. Failing those, it is the second of `classes_`, and a
        sensitivity or specificity is refused.
    coefficients_ : pandas.DataFrame
        Only with the linear learner on a table: the intercept and each column's `coefficient` in
        its own unit, and for two classes its `odds_ratio`.
    n_features_in_, feature_names_in_, classes_
        As in scikit-learn.

    Examples
    --------
    >>> import numpy as np
    >>> X, site = np.random.default_rng(0).normal(size=(300, 3)), np.arange(300) % 3
"""


class _CMBRL(TransformerMixin, Configurable):
    """The base of the classifier and the regressor."""

    _task: ClassVar[str]
    _model: Model

    def __init__(
        self,
        method: str = "cmbrl",
        *,
        learner: Any = "auto",
        backbone: str | os.PathLike[str] | nn.Module | None = None,
        params: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.learner = learner
        self.backbone = backbone
        self.params = params
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        domains: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        nuisance: Any = None,
    ) -> Self:
        """Learn from rows of a few domains.

        Parameters
        ----------
        X : data frame, array, tensor, sparse matrix, or list of str
            A row for each example. A frame may be of pandas, polars or pyarrow. A list holds image
            paths or, if data.text gives it a name, texts.
        y : array-like of shape (n_rows,)
            The labels.
        domains : array-like of shape (n_rows,), optional
            The domain of each row, such as its hospital. Finding a shortcut takes two or more.
        groups : array-like of shape (n_rows,), optional
            The subject of each row, such as its patient. A subject's rows stay in one fold, and
            count once in the tests.
        sample_weight : array-like of shape (n_rows,), optional
            How much each row counts in every phase, score and interval. Only ratios matter.
        nuisance : Concept, Words, str, array-like, data frame, or a list of these, optional
            What the model must not lean on. It is never needed to predict. A `Concept` or `Words`
            needs no labels, and neither does a text from `reliance_["nuisance"]`. Otherwise give
            a value for each row, such as its scanner: a category or a number, missing where it is
            unknown. A few dozen known rows can do. A frame holds several.

        Returns
        -------
        self

        Warns
        -----
        UserWarning
            For each thing to know about the data, such as a column that was left out.

        Examples
        --------
        >>> import pandas as pd
        >>> table = pd.DataFrame({"age": [30, 45, 60, 75] * 20, "site": ["a"] * 40 + ["b"] * 40})
        >>> model = CMBRLClassifier("linear").fit(table[["age"]], table["age"] > 50, table["site"])
        >>> model.validation_["accuracy"]
        1.0
        """
        params = self._parameters()
        names, nuisance = split_nuisance(nuisance, X)
        params = override(params, {"data.nuisance": [*params.data.nuisance, *names]})
        learner = None if isinstance(self.learner, str) else self.learner
        choose_learner(params.predictor, self._task, learner)  # A bad one is refused at once.
        dataset = as_dataset(X, y, domains, groups, params.data, sample_weight, nuisance)
        float_classes = self._task == "classification" and dataset.y.dtype.kind == "f"
        if float_classes and type_of_target(dataset.y, input_name="y") == "continuous":
            raise InputError("Unknown label type: continuous. Use CMBRLRegressor.")
        backbone = self.backbone if isinstance(self.backbone, nn.Module) else None
        job = Job(params, lambda: dataset, learner, backbone)
        with show_progress(self.verbose):
            prepared = job.run("prepare")
            Goal.in_params(params.evaluation, prepared.preprocessing.target)  # So is a bad goal.
            for note in prepared.summary.notes:
                if domains is not None or note != ONE_DOMAIN_WARNING:
                    warnings.warn(note, stacklevel=2)
            model = job.run_all().evaluation.model
        for note in model.predictor.notes:
            warnings.warn(note, stacklevel=2)
        return self._adopt(model)

    def _parameters(self) -> Params:
        """Gather the constructor's arguments, with the method's presets applied."""
        learner = self.learner if isinstance(self.learner, str) else import_path_of(self.learner)
        own = {"method": self.method, "predictor.learner": learner, "device": self.device}
        own |= {"data.task": self._task, "seed": str(seed_from(self.random_state))}
        params = override(override(Params(), own), self.params or {})
        if params.data.task != self._task:
            raise InputError(f"data.task cannot be changed on a {type(self).__name__}.")
        if learner != "auto":
            params = override(params, {"predictor.learner": learner})
        if isinstance(self.backbone, nn.Module):
            params = with_backbone(params, import_path_of(self.backbone))
        elif isinstance(self.backbone, str | os.PathLike):
            params = with_backbone(params, os.fspath(self.backbone))
        elif self.backbone is not None:
            raise InputError(
                f"backbone must be a name or a torch.nn.Module, not {self.backbone!r}."
            )
        return apply_method(params)

    def _adopt(self, model: Model) -> Self:
        self._model = model
        self.blanket_ = np.array(model.selected, dtype=int)
        self.latent_names_ = model.latent_names()
        self.invariance_, self.shortcuts_ = _invariance_and_shortcuts(model)
        self.validation_ = model.validation
        decisions = model.adaptation.decisions if model.adaptation else []
        table = pd.DataFrame(decisions, columns=["step", "taken", "gain", "reason"])
        self.adaptation_ = table.astype({"taken": bool, "gain": float})
        target, reader = model.preprocessing.target, model.preprocessing.reader
        if target.labels is not None:
            self.classes_ = target.label_array()[target.sorted_order()]
        record_features(self, reader.width, reader.given_names)
        return self

    @property
    def latents_(self) -> pd.DataFrame:
        """A row for each latent, the most important first."""
        check_is_fitted(self)
        return latent_table(self._model).reset_index(drop=True)

    @property
    def reliance_(self) -> pd.DataFrame:
        """A row for each concept that the predictions rely on, the largest share first."""
        check_is_fitted(self)
        if self._model.reliance is None:
            raise AttributeError("The release that trained this model stored no reliance_.")
        return as_reliance_table(self._model.reliance)

    @property
    def coefficients_(self) -> pd.DataFrame:
        """The linear learner's intercept and coefficients, in the columns' own units."""
        check_is_fitted(self)
        if (found := coefficients(self._model)) is None:
            raise AttributeError(
                "coefficients_ needs a model that is linear in a table's columns. Fit with "
                "learner='linear', or call explain."
            )
        return found

    @property
    def tests_(self) -> pd.DataFrame:
        """Every test of the search for the blanket, with its estimate, p-value and decision."""
        return self._model.blanket.tests_table(self.latent_names_)

    @property
    def threshold_(self) -> float | None:
        """The probability from which the positive class is predicted, if there is one."""
        return self._model.threshold

    @threshold_.setter
    def threshold_(self, value: float | None) -> None:
        check_is_fitted(self)
        check_share("threshold_", value)
        if value is not None and self._model.preprocessing.target.classes != 2:
            raise InputError("threshold_ needs a model of two classes.")
        model = self._model.with_threshold(None if value is None else float(value))
        if adaptation := model.adaptation:  # The account of an earlier threshold no longer holds.
            decisions = [own for own in adaptation.decisions if own.step != "threshold"]
            model = replace(model, adaptation=replace(adaptation, decisions=decisions, yields=None))
        self._adopt(model)

    def predict(self, X: Any) -> Array:
        """Predict the most likely class, or the number.

        Parameters
        ----------
        X : as in `fit`
            A frame's columns are matched by name, and it needs only those that the model uses.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> model = CMBRLClassifier("linear").fit([[0], [9]] * 10, ["a", "b"] * 10)
        >>> model.predict([[2], [7]]).tolist()
        ['a', 'b']
        """
        scaled = self._scaled(X)
        return self._model.decode(self._model.outputs(scaled, self.device))

    def evaluate(
        self,
        X: Any,
        y: Any,
        by: Any = None,
        groups: Any = None,
        *,
        sample_weight: Any = None,
        level: float = LEVEL,
    ) -> pd.DataFrame:
        """Score the model on labelled rows that it has not learnt from.

        Parameters
        ----------
        X : as in `predict`
        y : array-like of shape (n_rows,)
            The labels. A row with None or NaN is not scored.
        by : array-like of shape (n_rows,), str, or data frame, optional
            Each row's subgroup or batch, or the name of that column in X. A frame gives several.
        groups, sample_weight : array-like of shape (n_rows,), optional
            As in `fit`.
        level : float, default=0.9
            That of the intervals or sets whose `coverage` is measured.

        Returns
        -------
        pandas.DataFrame
            The row "all", and then one for each value of `by`, which for several columns is named
            as "sex = F". It has the number of `rows`, the metrics of metrics.json, and the ends of
            their 95% intervals, as `auroc_low` and `auroc_high`. An undefined figure is NaN.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0], [9]] * 10, ["a", "b"] * 10)
        >>> model.evaluate([[2], [7]], ["a", "a"], by=["F", "M"])["accuracy"].to_dict()
        {'all': 0.5, 'F': 1.0, 'M': 0.0}
        """
        refuse_other_order(X=X, y=y, by=by, groups=groups, sample_weight=sample_weight)
        x = self._scaled(X)
        columns = _subgroup_columns(by, X)
        for values in columns:
            _one_for_each_row(values, "by", len(x))
        groups = None if groups is None else _one_for_each_row(groups, "groups", len(x))
        labels = self._model.preprocessing.target.encode_some(_one_for_each_row(y, "y", len(x)))
        weight = _weights(sample_weight, len(x))
        labelled = Labelled.of(self._model, x, labels, groups, weight, level, self.device)
        parts = [
            (value if len(columns) == 1 else f"{values.name} = {value}", rows)
            for values in columns
            for value, rows in rows_by_value(values).items()
        ]
        everything = (ALL, np.arange(len(x)))
        return as_table([(name, labelled.scores(rows)) for name, rows in (everything, *parts)])

    def audit(self, X: Any, groups: Any = None) -> pd.DataFrame:
        """Compare new rows with the training rows, and name what is likely wrong with them.

        It needs no labels. `predict` warns of the severe findings.

        Parameters
        ----------
        X : as in `predict`
            Include any column that was removed as a shortcut, to learn whether it has changed.
        groups : array-like of shape (n_rows,), optional
            As in `fit`, so that many rows of a few unusual people raise no alarm. Without it, and
            in `predict`, people are taken to have as many rows as they had in training.

        Returns
        -------
        pandas.DataFrame
            A row for each finding: the `column`, the `problem`, the `severity`, the number of
            `rows` that have it, and the `evidence` in words. The severity is "high" if the training
            domains show nothing like it and it moves those rows' predictions, and otherwise "low".

        Examples
        --------
        >>> import pandas as pd
        >>> from cmbrl import CMBRLClassifier
        >>> X = pd.DataFrame({"cholesterol": [150, 190, 230, 270, 310] * 40})
        >>> model = CMBRLClassifier("linear", random_state=0).fit(X, X["cholesterol"] > 240)
        >>> model.audit(X / 38.67)[["column", "problem", "severity"]].to_numpy().tolist()
        [['cholesterol', 'unit or scale', 'high']]
        """
        refuse_other_order(X=X, groups=groups)
        new = self._new_rows(X, groups)
        return as_frame(audit(self._model, new))

    def adapt(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        *,
        threshold: float | None = None,
        sensitivity: float | None = None,
        specificity: float | None = None,
    ) -> Self:
        """Make a model for the domain that these rows come from. This one stays as it is.

        Without labels it does without empty columns and codes like -999, allows for another class
        rate, and learns what each removed shortcut means there. With labels it also recalibrates,
        and learns more as they grow. Labels judge every step. Without them it takes only those that
        helped on left-out training domains. Score the result on other rows than these.

        Parameters
        ----------
        X : as in `audit`
            Rows of one domain, drawn as later rows will be. Steps without labels need 50.
        y : array-like of shape (n_rows,), optional
            Their labels, with None or NaN where there is none. Learning takes 10 people's.
            They also calibrate `predict_interval` and `predict_set` for this domain.
        groups : array-like of shape (n_rows,), optional
            The subject of each row, such as its patient. Every step is then judged on other
            subjects than it learnt from. Leave it out if later rows are of these same subjects.
        sample_weight : array-like of shape (n_rows,), optional
            How much each row counts in every step, as in `fit`. Only ratios matter.
        threshold, sensitivity, specificity : float, optional
            For two classes, one of: the probability from which `predict` gives the positive class,
            the share of that class that it should catch, or the share of the other that it should
            clear. `adaptation_` says what the threshold yields.

        Returns
        -------
        estimator
            A new fitted estimator, whose `adaptation_` says what changed and why.

        Raises
        ------
        InputError
            If the model is adapted already, the blanks in `y` seem to stand for a class, or the
            rows are too few to set the threshold.

        Warns
        -----
        UserWarning
            If nothing was changed, or a column with a severe finding is still read.

        Examples
        --------
        >>> from cmbrl import CMBRLRegressor
        >>> X = [[float(x)] for x in range(100)]
        >>> model = CMBRLRegressor("linear", random_state=0).fit(X, range(100))
        >>> model.adapt(X, range(30, 130)).predict([[50.0]]).round().tolist()
        [80.0]
        """
        refuse_other_order(X=X, y=y, groups=groups, sample_weight=sample_weight)
        new = self._new_rows(X, groups)
        target = self._model.preprocessing.target
        goal = Goal.of(
            target, threshold=threshold, sensitivity=sensitivity, specificity=specificity
        )
        labels = None if y is None else target.encode_some(_one_for_each_row(y, "y", len(new.x)))
        model = adapt(self._model, new, labels, goal, weight=_weights(sample_weight, len(new.x)))
        for note in warnings_about(model):
            warnings.warn(note, stacklevel=2)
        return copy.copy(self)._adopt(model)  # noqa: SLF001

    def explain(self, X: Any) -> pd.DataFrame:
        """Split each prediction into a contribution of each column.

        They are Shapley values, estimated from a few fixed orders of the columns. A row's
        contributions add up to its prediction less that for an average row. For numbers they are in
        the label's units. For two classes they are log-odds of the positive one, and for more
        they are in the logit of the row's most likely class. They describe the model, and not
        causes.

        Parameters
        ----------
        X : as in `predict`

        Returns
        -------
        pandas.DataFrame
            A row for each input, and a column for each of the table's, which is 0 if the model
            does not use it. For images and wide arrays the columns are the latents. A text's
            strongest words get columns such as "review: awful", with what deleting the word
            would take from the prediction. The text's own column then holds the rest.

        Examples
        --------
        >>> from cmbrl import CMBRLRegressor
        >>> model = CMBRLRegressor("linear", params={"data.validation": 0}, random_state=0)
        >>> model = model.fit([[0, 5], [2, 5]] * 20, [10, 30] * 20)
        >>> model.explain([[2, 5]]).round().to_dict("records")
        [{'x0': 10.0, 'x1': 0.0}]
        """
        scaled, inputs = self._scaled(X), self._model.preprocessing.reader.accept(X)
        return _indexed_like(X, contributions(self._model, scaled, self.device, inputs))

    def transform(self, X: Any) -> Array:
        """Compute the latents that the model predicts from.

        They are free of the shortcuts and nuisances that `predict` ignores. One that is a column or
        a latent is left out, and one that moves the others is projected out of them. If that is not
        enough, each latent keeps only the part that the prediction explains. `encode` gives the
        latents as they are.

        Parameters
        ----------
        X : as in `predict`

        Returns
        -------
        ndarray of shape (n_rows, n_latents)
            A column for each of `get_feature_names_out()`.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0, 1], [1, 0]] * 10, [0, 1] * 10)
        >>> model.transform([[0, 1]]).round().tolist()
        [[-1.0, 1.0]]
        """
        scaled = self._scaled(X)
        return without_shortcuts(self._model, scaled, self.device).double().numpy()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the latents that the model predicts from.

        Parameters
        ----------
        input_features : array-like of str, optional
            Not used. It is here for scikit-learn's interface.

        Returns
        -------
        ndarray of str
            The blanket, less any column that the model ignores, such as a shortcut.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0, 1], [1, 0]] * 10, [0, 1] * 10)
        >>> model.get_feature_names_out().tolist()
        ['x0', 'x1']
        """
        check_is_fitted(self)
        return np.array(self._model.latent_names(), dtype=object)[self._model.used]

    def encode(self, X: Any) -> pd.DataFrame:
        """Compute every latent, whether the model uses it or not.

        Parameters
        ----------
        X : as in `fit`

        Returns
        -------
        pandas.DataFrame
            A column for each of `latent_names_`. A narrow table's are its columns, standardised.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0, 1], [1, 0]] * 10, [0, 1] * 10)
        >>> model.encode([[0, 1]]).round().to_dict("records")
        [{'x0': -1.0, 'x1': 1.0}]
        """
        scaled = self._scaled(X, every=True)
        z = self._model.encode(self._model.repaired(scaled), self.device).double().numpy()
        return _indexed_like(X, pd.DataFrame(z, columns=self._model.latent_names()))

    def decode(self, Z: Any) -> Array:
        """Compute what the decoder makes of some latents.

        Parameters
        ----------
        Z : pandas.DataFrame or array-like of shape (n_rows, n_latents)
            As `encode` gives them.

        Returns
        -------
        ndarray
            The VAE's input, in its own units. Pixels have the shape (n_rows, channels, height,
            width). For photographs it is the backbone's features, and for a table its columns as
            numbers.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[2, 7], [4, 5]] * 10, [0, 1] * 10)
        >>> model.decode(model.encode([[2, 7]])).round().tolist()
        [[2.0, 7.0]]
        """
        check_is_fitted(self)
        return decoded(self._model, Z)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a folder, for `cmbrl.load` and `cmbrl predict`. Nothing is pickled.

        Parameters
        ----------
        folder : str or path
            It must be new, empty, or hold an earlier model, which is replaced.

        Examples
        --------
        >>> import os, tempfile
        >>> model = CMBRLClassifier("linear").fit([[0], [1]] * 10, [0, 1] * 10)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(folder)
        ...     "model.json" in os.listdir(folder)
        True
        """
        check_is_fitted(self)
        self._model.save(Path(folder))

    def _regions(self, X: Any, level: float) -> Array:
        """Give standardised intervals, or sets, and warn if their level cannot be promised."""
        check_is_fitted(self)
        note = caveat(self._model, level)
        regions = self._model.outputs_and_regions(self._scaled(X), self.device, level)[1]
        if note:
            warnings.warn(note, stacklevel=3)
        assert regions is not None
        return regions

    def _scaled(self, X: Any, every: bool = False) -> Tensor:
        """Read the columns that the model uses, or `every` one. A bad image is an error."""
        check_is_fitted(self)
        reader = self._model.preprocessing.reader
        x = reader.accept(X)
        with show_progress(self.verbose):
            if every and self._model.representation.keeps_columns:
                scaled, reading = self._model.preprocessing.inputs(x, self.device)
            else:
                scaled, reading = scaled_inputs(self._model, x, self.device)
        for row, reason in sorted(reading.problems.items()):
            raise InputError(f"Cannot read {(reader.pictures(x) or [])[row][:200]}: {reason}.")
        return scaled

    def _new_rows(self, X: Any, groups: Any) -> NewRows:
        """Read all the columns that the rows have. An image that cannot be read is skipped."""
        check_is_fitted(self)
        with show_progress(self.verbose):
            new = NewRows.of(self._model, self._model.preprocessing.reader.accept(X), self.device)
        if unread := len(new.reading.problems):
            warnings.warn(f"Skipped {unread:,} images that cannot be read.", stacklevel=3)
        if groups is None:
            return new
        rows = len(new.x)
        return replace(new, person=group_numbers(_one_for_each_row(groups, "groups", rows), rows))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        return tags


class _CheckedScore:
    """Comes before scikit-learn's mixins, whose `score` would not notice a reordered y."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy, or for numbers R².

        Parameters
        ----------
        X : as in `predict`
        y : array-like of shape (n_rows,)
        sample_weight : array-like of shape (n_rows,), optional

        Returns
        -------
        float

        Examples
        --------
        >>> model = CMBRLClassifier("linear").fit([[0], [9]] * 10, ["a", "b"] * 10)
        >>> model.score([[2], [7]], ["a", "a"])
        0.5
        """
        refuse_other_order(X=X, y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))  # type: ignore[misc]


class CMBRLClassifier(_CheckedScore, ClassifierMixin, _CMBRL):
    __doc__ = f"""A classifier for a domain that it has not seen.{_DOCUMENTATION}\
    >>> model = CMBRLClassifier(learner="linear", random_state=0)
    >>> model.fit(X, X[:, 0] > 0, domains=site).predict([[2, 0, 0], [-2, 0, 0]]).tolist()
    [True, False]
    """
    _task = "classification"

    def predict_proba(self, X: Any) -> Array:
        """Predict class probabilities.

        Parameters
        ----------
        X : as in `predict`

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            A column for each of `classes_`.

        Examples
        --------
        >>> model = CMBRLClassifier("linear").fit([[0], [1]] * 10, ["no", "yes"] * 10)
        >>> model.predict_proba([[1]]).round(1).tolist()
        [[0.0, 1.0]]
        """
        scaled = self._scaled(X)
        p = self._model.outputs(scaled, self.device).double().softmax(1).numpy()
        return p[:, self._model.preprocessing.target.sorted_order()]

    def predict_set(self, X: Any, level: float = LEVEL) -> Array:
        """Give each row the classes that it may have, meant to hold in a new domain.

        This is conformal prediction, calibrated on left-out training domains or on the labels that
        `adapt` was given. A set always has the most likely class.

        Parameters
        ----------
        X : as in `predict`
        level : float, default=0.9
            The share of labels that the sets should hold, on average over rows and domains. It
            does not hold for each class: to catch a rare one, set a threshold by its sensitivity.

        Returns
        -------
        ndarray of bool, of shape (n_rows, n_classes)
            A column for each of `classes_`.

        Warns
        -----
        UserWarning
            If the domains or labels are too few to promise that level. It says what they can.

        Examples
        --------
        >>> import numpy as np
        >>> from cmbrl import CMBRLClassifier
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> model = CMBRLClassifier("linear", random_state=0).fit(x[:, None], x > noise)
        >>> model.predict_set([[0], [3]]).tolist()
        [[True, True], [False, True]]
        """
        return self._regions(X, level)[:, self._model.preprocessing.target.sorted_order()]


class CMBRLRegressor(_CheckedScore, RegressorMixin, _CMBRL):
    __doc__ = f"""A regressor for a domain that it has not seen.{_DOCUMENTATION}\
    >>> model = CMBRLRegressor(learner="linear", random_state=0)
    >>> model.fit(X, 10 + 3 * X[:, 0], domains=site).predict([[1, 0, 0]]).round().tolist()
    [13.0]
    """
    _task = "regression"

    def predict_interval(self, X: Any, level: float = LEVEL) -> Array:
        """Give each row an interval for its label, meant to hold in a new domain.

        This is conformal prediction, calibrated on left-out training domains or on the labels that
        `adapt` was given. Rows like those with large errors get wider intervals.

        Parameters
        ----------
        X : as in `predict`
        level : float, default=0.9
            The share of labels that the intervals should hold, on average over rows and domains.

        Returns
        -------
        ndarray of shape (n_rows, 2)
            The lower and upper ends.

        Warns
        -----
        UserWarning
            If the domains or labels are too few to promise that level. It says what they can.

        Examples
        --------
        >>> import numpy as np
        >>> from cmbrl import CMBRLRegressor
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 4000))
        >>> model = CMBRLRegressor("linear", random_state=0).fit(x[:, None], 10 * x + noise)
        >>> model.predict_interval([[0.5]], 0.95).round().tolist()
        [[3.0, 7.0]]
        """
        regions, target = self._regions(X, level), self._model.preprocessing.target
        return regions * target.std + target.mean


def load(
    folder: str | os.PathLike[str], device: str = "auto", *, trust: Iterable[str] = ()
) -> CMBRLClassifier | CMBRLRegressor:
    """Load a model that `save`, `cmbrl run`, `dvc repro` or a sweep wrote.

    Parameters
    ----------
    folder : str or path
        The model's folder, or that of the run.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to predict.
    trust : list of str, optional
        Types that a model with your own learner or backbone may hold, such as
        "sklearn.tree._tree.Tree". Loading imports them, so trust only what you know. The error
        lists those that are needed. The built-in learners need none.

    Returns
    -------
    CMBRLClassifier or CMBRLRegressor
        The fitted estimator.

    Raises
    ------
    InputError
        If a file is missing or damaged, or a type is not trusted.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     CMBRLClassifier("linear").fit([[0], [1]] * 10, ["no", "yes"] * 10).save(folder)
    ...     load(folder).predict([[1]]).tolist()
    ['yes']
    """
    model = Model.load(Path(folder), {trust} if isinstance(trust, str) else set(trust))
    kind = CMBRLRegressor if model.preprocessing.target.labels is None else CMBRLClassifier
    stored, chosen = model.params, chosen_values(model.params)
    if stored.data.source != Params().data.source:
        for key in ("data.drop", "evaluation.by"):  # Such columns of a file may not reach a model.
            chosen.pop(key, None)
    learner = chosen.pop("predictor.learner", "auto")
    learner = getattr(model.predictor.ensemble, "template", learner)
    estimator = kind(stored.method, learner=learner, params=chosen or None, device=device)
    estimator.set_params(random_state=stored.seed, backbone=model.preprocessing.reader.user_module)
    return estimator._adopt(model)  # noqa: SLF001


def _invariance_and_shortcuts(model: Model) -> tuple[dict[str, Any], pd.DataFrame]:
    """Describe the check and the suspects. Adaptation may use a shortcut that training removed."""
    invariance, shortcuts = invariance_summary(model), shortcuts_summary(model)
    if model.adaptation:
        findings = model.predictor.findings
        for shortcut, finding in zip(shortcuts, findings, strict=False):
            shortcut["removed"] = model.ignores(finding)
        names = model.latent_names()
        used = {names[latent] for latent in model.used}
        invariance["left_out"] = [name for name in invariance["left_out"] if name not in used]
        if any(finding.removed and not model.ignores(finding) for finding in findings):
            invariance["status"] = "differs"
    table = pd.DataFrame(shortcuts, columns=SHORTCUT_FIELDS)
    return invariance, table.astype({"p_value": float, "removed": bool, "cost": float})


def _one_for_each_row(values: Any, name: str, rows: int) -> Array:
    column = as_column(values, name)
    if len(column) != rows:
        advice = f"Give {'a label or None' if name == 'y' else 'one'} for each row."
        raise InputError(f"X has {rows:,} rows, and {name} {len(column):,}. {advice}")
    return column


def _weights(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    return checked_weights(_one_for_each_row(sample_weight, "sample_weight", rows), "sample_weight")


def _subgroup_columns(by: Any, x: Any) -> list[pd.Series]:
    if isinstance(by, str):
        if not isinstance(x, pd.DataFrame):
            raise InputError("by names a column, and X is no pandas frame. Pass its values.")
        return [x.rename(columns=str)[Names("column", map(str, x.columns)).find(by)]]
    if isinstance(by, pd.DataFrame):
        return [values for _, values in by.items()]
    if isinstance(by, pd.Series | pd.Categorical):
        return [pd.Series(by)]
    return [] if by is None else [pd.Series(as_column(by, "by"))]


def _indexed_like(x: Any, table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(x.index) if isinstance(x, pd.DataFrame | pd.Series) else table
