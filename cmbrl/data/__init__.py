"""The import path that models logged to MLflow by release 0.1.0 use. Nothing else belongs here."""
