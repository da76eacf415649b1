"""The steps of cmbrl.steps as DVC stages, each of which writes a folder."""
