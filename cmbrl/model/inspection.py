"""The estimators' view into a model: contributions, coefficients, and its latents."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from cmbrl.inputs.dataset import Array
from cmbrl.model.base import HasModel
from cmbrl.model.coefficients import coefficients
from cmbrl.model.explanation import contributions
from cmbrl.model.latents import decoded, latent_table, without_shortcuts


class Inspected(HasModel):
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
    def latents_(self) -> pd.DataFrame:
        """A row for each latent, the most important first."""
        check_is_fitted(self)
        return latent_table(self._model).reset_index(drop=True)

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
        table = pd.DataFrame(z, columns=self._model.latent_names())
        return table.set_axis(X.index) if isinstance(X, pd.DataFrame | pd.Series) else table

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
            does not use it. For images and wide arrays the columns are the latents.

        Examples
        --------
        >>> from cmbrl import CMBRLRegressor
        >>> model = CMBRLRegressor("linear", params={"data.validation": 0}, random_state=0)
        >>> model = model.fit([[0, 5], [2, 5]] * 20, [10, 30] * 20)
        >>> model.explain([[2, 5]]).round().to_dict("records")
        [{'x0': 10.0, 'x1': 0.0}]
        """
        scaled = self._scaled(X)
        table = contributions(self._model, scaled, self.device)
        return table.set_axis(X.index) if isinstance(X, pd.DataFrame | pd.Series) else table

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
        z = self._model.all_latents(self._model.repaired(scaled), self.device)
        return without_shortcuts(self._model, z).double().numpy()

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
