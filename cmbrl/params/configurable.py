"""Let scikit-learn's `get_params` and `set_params` reach single keys of an estimator's `params`."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator

from cmbrl.params.parse import OPTIONS_KEY, dotted, override
from cmbrl.params.schema import Params


class Configurable(BaseEstimator):
    params: Mapping[str, Any] | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the estimator's parameters.

        Parameters
        ----------
        deep : bool, default=True
            Whether to list a learner's own parameters as `learner__NAME`, and each key that
            `params` holds as `params__KEY`.

        Returns
        -------
        dict

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> CMBRLClassifier(params={"latent": {"steps": 500}}).get_params()["params__latent.steps"]
        500
        """
        found: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.params, Mapping):
            for key, value in dotted(self.params):
                found[f"params__{key}"] = value
                if key.startswith(f"{OPTIONS_KEY}."):
                    found[key.replace(f"{OPTIONS_KEY}.", "learner__")] = value
        return found

    def set_params(self, **values: Any) -> Self:
        """Set some of the estimator's parameters, as a grid search does.

        Parameters
        ----------
        **values
            Any argument of the constructor. `learner__NAME` sets an option of the learner.
            `params__latent__steps` or `params__latent.steps` sets that one key of `params`.

        Returns
        -------
        self

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier(learner="boosting")
        >>> model.set_params(learner__max_depth=4, params__blanket__level=0.1).params
        {'predictor.options.max_depth': 4, 'blanket.level': 0.1}
        """
        learner = values.get("learner", getattr(self, "learner", None))
        prefixes = {"params__": ""}
        if isinstance(learner, str | type):  # An estimator takes its own parameters.
            prefixes["learner__"] = f"{OPTIONS_KEY}."
        keys = {}
        for name in list(values):
            for prefix, section in prefixes.items():
                if name.startswith(prefix):
                    key = name.removeprefix(prefix)
                    keys[section + (key if section else key.replace("__", "."))] = values.pop(name)
        override(Params(), keys)
        super().set_params(**values)
        if keys:
            self.params = dict(dotted(self.params or {})) | keys
        return self
